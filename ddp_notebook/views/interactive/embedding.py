"""Makes an interactive view into one piece of HTML, with its own script, style and data.

Such an output needs no widget manager, kernel, network or other output. So it works on hosted
front ends, in a frame of its own, in a reopened notebook and in nbconvert's pages.
"""

import base64
import functools
import gzip
import hashlib
import json
import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

_MODULE_SYNTAX = re.compile(r'^import [^;]* from "[./\w]+\.js";\n|^export ', re.MULTILINE)


@dataclass(frozen=True)
class View:
    """An interactive HTML view, whose scripts and styles are in the folder `views/<name>`.

    The scripts are in the order they depend on each other. The last one has a function `render`,
    which makes an element from the data.
    """

    name: str
    scripts: tuple[str, ...]
    styles: tuple[str, ...]


def html(view: View, data: object, fallback: str, key: str = "") -> str:
    """The markup. It shows `fallback` where scripts do not run, as in an untrusted notebook.

    Outputs with the same `key` are frames of one view. `render` also gets the last one's element.
    """
    tag, script = _program(view)
    text = json.dumps(data, separators=(",", ":"))
    packed = base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
    frames = f' data-frame-of="{escape(key)}"' if key else ""
    # The classes keep MathJax from reading dollar signs in names as formulas.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><div class="ddpn-fallback">{fallback}</div>'
        f'<{tag} data-packed="{packed}"{frames}></{tag}><script>{script}</script></div>'
    )


@functools.cache
def _program(view: View) -> tuple[str, str]:
    """A tag, and a script that defines it. Each version has its own tag: a page may hold two."""
    shared = [_read("interactive", name) for name in ("dom.js", "embedding.js")]
    modules = "".join([*shared, *(_read(view.name, name) for name in view.scripts)])
    styles = [_read("interactive", "theme.css"), *(_read(view.name, name) for name in view.styles)]
    # Indentation would be a tenth of what each output adds to the notebook's file.
    code, style = (
        re.sub(r"(?m)^ +", "", text) for text in (_MODULE_SYNTAX.sub("", modules), "".join(styles))
    )
    tag = f"ddpn-{view.name}-{hashlib.sha256((code + style).encode()).hexdigest()[:8]}"
    # Not a module: some front ends run a page's scripts by evaluating their text.
    return tag, f'(() => {{"use strict";\n{code}define("{tag}", {json.dumps(style)}, render);}})();'


def _read(folder: str, name: str) -> str:
    return (Path(__file__).parents[1] / folder / name).read_text(encoding="utf-8")
