"""Tells whether a string is likely to be a secret, by its form or by its name."""

import re

FORMATS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,}|gh[pousr]_\w{16,}|github_pat_\w{16,}|glpat-[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|xox[abprs]-[\w-]{10,}|wandb_v1_\w{16,}|KGAT_\w{16,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?-----END [A-Z ]*-----)?"
    r"|(?<=://)[^\s/:@{}]+:[^\s/@{}]+(?=@)"  # a user and a password in a URL
    r"|(?<=\bBearer )[\w.~+/=-]{12,}|(?<=[?&]sig=)[\w%+/=-]{16,}|(?<=Signature=)[\w%+/=-]{16,}"
)
_NAMES = re.compile(
    r"(^|_)(token|secret|password|passwd|pwd|passphrase|credentials?|auth|authorization|apikey"
    r"|(api|access|secret|private|account|kaggle|wandb)_key)(_?\d+)?$"
)
_OF_A_TOKENIZER = re.compile(
    r"(pad|[be]o[a-z]|unk|sep|cls|mask|start|end|stop|image|special)_token"
)
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=_-]{20,}")
SHORTEST = 8  # of a value that is looked for in other text
REMOVED = "<removed>"


def is_secret(name: str, value: str) -> bool:
    """Whether a string is likely to be one: by its form, or by the name that it is given."""
    if FORMATS.search(value):
        return True
    if is_secret_name(name):
        a_word = _plain(name) == "token" and len(value) < SHORTEST  # of a text
        markup = re.fullmatch(r"<.*>|\[.*\]", value)
        return bool(value.strip()) and not (a_word or markup or name == "PWD")
    return _plain(name).rpartition("_")[2] in ("key", "login") and bool(_KEY_LIKE.fullmatch(value))


def without_arguments(command: str) -> str:
    """A magic or a shell command without the values of its secret flags and variables."""
    words = command.split()
    for n, word in enumerate(words):
        name, equals, value = word.partition("=")
        if equals and is_secret(name, value):
            words[n] = f"{name}={REMOVED}"
        elif n and is_secret(words[n - 1], word):
            words[n] = REMOVED
    return " ".join(words)


def is_distinctive(value: str) -> bool:
    """Whether it is unlikely to occur by chance, as a word such as "password" would."""
    return len(value) >= SHORTEST and not re.fullmatch(r"[a-z_]*", value)


def _plain(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")


def is_secret_name(name: str) -> bool:
    return bool(_NAMES.search(_plain(name))) and not _OF_A_TOKENIZER.search(_plain(name))
