"""The code with which a script reads its flags. Its source is copied into the script.

So it imports the rest inside its function, and uses nothing of ddp_notebook.
"""

import typing


def read_script_flags(**defaults: typing.Any) -> typing.Any:
    """Parse the command line. Each flag takes values of its default's kind."""
    import argparse
    import ast
    import contextlib
    import types

    def number(text: str) -> float:
        """For an int's flag: 1e3 is the int 1000, and 1e-3 stays a float."""
        with contextlib.suppress(ValueError):
            return int(text)
        return int(float(text)) if float(text).is_integer() else float(text)

    def boolean(text: str) -> bool:
        return bool(["false", "true", "0", "1", "no", "yes"].index(text.lower()) % 2)

    def literal(text: str) -> typing.Any:
        """For a default that has no kind: a Python literal, or else the text."""
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(text)
        return text

    readers: dict[type, typing.Any] = {bool: boolean, int: number, float: float, str: str}
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, default in defaults.items():
        words = dict.fromkeys([name[0] + name[1:].replace("_", "-"), name])
        is_list = isinstance(default, list | tuple)
        kinds = {type(each) for each in (default if is_list else [default])}
        how: dict[str, typing.Any] = {"nargs": "*"} if is_list else {}
        if isinstance(default, bool):
            how = {"nargs": "?", "const": True, "metavar": "true|false"}
        parser.add_argument(
            *(f"--{word}" for word in words),
            dest=name,
            type=readers.get(kinds.pop(), literal) if len(kinds) == 1 else literal,
            default=default,
            help=f"Default: {default!r}".replace("%", "%%"),
            **how,
        )
        if isinstance(default, bool) and f"no_{name}" not in defaults:
            opposites = (f"--no-{word}" for word in words)
            parser.add_argument(*opposites, dest=name, action="store_false", default=default)
    values = vars(parser.parse_args())
    values |= {name: tuple(values[name]) for name in values if isinstance(defaults[name], tuple)}
    return types.SimpleNamespace(values=values, are_defaults=values == defaults)
