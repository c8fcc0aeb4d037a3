"""Tells whether a string is a secret by rule, or only looks like one."""

import re
from collections.abc import Callable

FORMATS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]*[A-Za-z0-9]{16}[\w-]*|gh[pousr]_\w{16,}|github_pat_\w{16,}|glpat-[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|xox[abprs]-[\w-]{10,}|wandb_v1_\w{16,}|KGAT_\w{16,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?-----END [A-Z ]*-----)?"
    r"|(?<=://)[^\s/:@{}]*:[^\s/@{}]+(?=@)"  # a user and a password in a URL
    r"|(?<=\bBearer )[\w.~+/=-]{12,}|(?<=[?&]sig=)[\w%+/=-]{16,}|(?<=Signature=)[\w%+/=-]{16,}"
)
# A string under one of these names is a secret, with or without words before it, as in db_password.
SECRET_NAMES = (
    *("password", "passwd", "pgpassword", "passphrase", "secret", "apikey", "api_key"),
    *("access_key", "private_key", "secret_key", "access_token", "api_token", "auth_token"),
    *("github_token", "hf_token", "hub_token", "refresh_token", "session_token", "bot_token"),
    *("pwd", "db_pass"),
)
# So is one under these, if it has a key's form: 16 letters and digits in a row.
KEY_NAMES = ("token", "key", "auth", "login", "secrets", "api_keys")
_NAMES = re.compile(
    r"((^|_)(secret|pass|pwd|passphrase|credential|auth|authorization|apikey"
    r"|(api|access|secret|private|account|kaggle|wandb)_key"
    r"|(api|access|auth|bearer|bot|github|hf|hub|refresh|session)_token)|password|passwd)s?(_?\d+)?$"
)
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])([\w+=-]*[A-Za-z0-9]{16}[\w+=-]*|[0-9a-f-]{36})")
_TOKEN_LIKE = re.compile(r"hf_\w+|[\w.:+/=-]{12,}")  # and unlike a tokenizer's
_PATH = re.compile(r"[~.]{0,2}(/[\w. -]{1,15})+/?|[\w~./-]+\.(json|ya?ml|txt|pem|env)")
_ASSIGNED = re.compile(r"""(\w+)(["']?\s*[=:]\s*(["']))((?:(?!\3).)+)(?=\3)""")
SHORTEST = 8  # of a value that is looked for in other text
REMOVED = "<removed>"


def is_secret(name: str, value: str) -> bool:
    """Whether a string has a secret's format, or is given a name in one of the lists."""
    if _ends_in(name, KEY_NAMES) and _KEY_LIKE.fullmatch(value):
        return True
    is_folder = _plain(name) == "pwd" and re.match(r"[~.]{0,2}/|[A-Z]:\\|\.+$", value)
    named = _ends_in(name, SECRET_NAMES) and not is_folder
    return bool(FORMATS.search(value) or (named and value.strip() and not _PATH.fullmatch(value)))


def looks_secret(name: str, value: str) -> bool:
    """A guess from its name and its shape. It may mark code, or edit a comment."""
    if is_secret(name, value):
        return True
    if not value.strip() or name in ("PWD", "OLDPWD") or _PATH.fullmatch(value):
        return False
    last = _plain(name).rpartition("_")[2]
    if _NAMES.search(_plain(name)):
        return last != "pass" or not re.fullmatch(r"[a-z]+|\d+", value)  # as a "first" pass is
    form = {"token": _TOKEN_LIKE, **dict.fromkeys(["tokens", "key", "keys", "login"], _KEY_LIKE)}
    return last in form and bool(form[last].fullmatch(value))


def without_assigned(text: str, judge: Callable[[str, str], bool] = looks_secret) -> str:
    """Text without the quoted secrets that it gives a name, as code in a comment does."""

    def replacement(match: re.Match[str]) -> str:
        is_field = match[4].startswith(("{", "%", "$"))  # of a template
        secret = judge(match[1], match[4]) and not is_field
        return match[1] + match[2] + (REMOVED if secret else match[4])

    return _ASSIGNED.sub(replacement, text)


def without_arguments(command: str) -> str:
    """A magic or a shell command without the values of its secret flags and variables."""
    words = re.sub(r"\s*=\s*", "=", command).split() if "env " in command else command.split()
    for n, word in enumerate(words):
        name, equals, value = word.partition("=")
        if equals and looks_secret(name, value):
            words[n] = f"{name}={REMOVED}"
        elif n and any(looks_secret(each, word) for each in (words[n - 1], *{"login"} & {*words})):
            words[n] = REMOVED
    return " ".join(words)


def is_distinctive(value: str) -> bool:
    """Whether it is unlikely to occur by chance, as a word such as "password" would."""
    return len(value) >= SHORTEST and not re.fullmatch(r"[a-z_]*", value)


def _ends_in(name: str, endings: tuple[str, ...]) -> bool:
    return f"_{_plain(name)}".endswith(tuple(f"_{each}" for each in endings))


def _plain(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")


def is_secret_name(name: str) -> bool:
    return bool(_NAMES.search(_plain(name))) or _plain(name).endswith("token")
