"""What the interactive views share: the element that holds one, its colours, and DOM helpers."""
