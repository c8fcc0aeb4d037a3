"""A rank's IPython shell, with its variables, input, completion, debugger and widgets."""
