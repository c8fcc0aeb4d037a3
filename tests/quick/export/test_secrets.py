"""No likely secret is written to a script."""

import pytest

from ddp_notebook.export import script
from ddp_notebook.records.journal import Entry, Step, literals
from ddp_notebook.records.launch import Placement, Settings

HUB = "hf_" + "aB3" * 11
OPAQUE = "q7" * 20


def exported(code="", environ=(), **pushed):
    entry = Entry([Step("cell", code, pushed=literals(pushed), ending="finished")], 0, 0)
    placement = Placement(("cpu",), "gloo", "")
    made = script.write([entry], ["torchrun"], Settings(), placement, (), dict(environ))
    compile(made.text, "t.py", "exec")
    return made.text + "\n".join(made.flags)


@pytest.mark.parametrize(
    ("pushed", "line"),
    [
        ({"token": HUB}, 'token = os.environ["TOKEN"]'),
        ({"t": HUB}, 't = os.environ["T_SECRET"]'),
        ({"t": HUB.encode()}, 't = os.environ["T_SECRET"].encode()'),
        ({"db_password": OPAQUE}, 'db_password = os.environ["DB_PASSWORD"]'),
        ({"key": OPAQUE}, 'key = os.environ["KEY_SECRET"]'),
        ({"cfg": {"lr": 1, "apiKey": OPAQUE}}, """{'lr': 1, 'apiKey': os.environ["APIKEY"]}"""),
        ({"url": f"https://me:{OPAQUE}@example.org/x"}, 'url = os.environ["URL_SECRET"]'),
        ({"headers": [("a", f"Bearer {OPAQUE}")]}, 'os.environ["HEADERS_SECRET"]'),
    ],
)
def test_a_pushed_secret_is_read_from_the_environment(pushed, line):
    text = exported(**pushed)
    assert line in text
    assert HUB not in text
    assert OPAQUE not in text


@pytest.mark.parametrize(
    "code",
    [
        f"login('{HUB}')  # {HUB}",
        f"wandb.login(key='{OPAQUE}')",
        f"login('{OPAQUE}')",
        f"WANDB_KEY = '{OPAQUE}'",
        f"OPENAI_KEY = '{OPAQUE}'",
        f"os.environ['KAGGLE_KEY'] = '{OPAQUE}'",
        f"HUGGINGFACE_TOKEN = '{OPAQUE}'",
        f"AWS_SESSION_TOKEN = 'a/{OPAQUE}'",
        f"get(url, auth=('me', '{OPAQUE}'))",
        f"connect(pwd='&{OPAQUE}')",
        f"api_key = os.getenv('K') or '{OPAQUE}'",
        f"token = '{OPAQUE}'.strip() if rank else None",
        f"user, DB_PASS = 'me', '{OPAQUE}'",
        f"secrets = {{'wandb': '{OPAQUE}'}}",
        f"api_keys = ['{OPAQUE}']",
        f"url = 'redis://:{OPAQUE}@example.org'",
        f"# PGPASSWORD = '{OPAQUE}'",
        f"!wandb login --relogin {OPAQUE}",
        f"%timeit wandb.login(key='{OPAQUE}')",
        f"%env WANDB_API_KEY = {OPAQUE}",
        f"os.environ['WANDB_API_KEY'] = '{OPAQUE}'",
        f"os.environ.setdefault('HF_TOKEN', '{OPAQUE}')",
        f"""settings = '{{"password": "{OPAQUE}"}}'""",
        f"def f(a, secret='{OPAQUE}'): pass",
        f"h = f'{{rank}} {HUB}'",
        f"%env MY_TOKEN={OPAQUE}",
        f"!hf auth login --token {OPAQUE}",
        f"password = '{OPAQUE}'\n# it is {OPAQUE}",
    ],
)
def test_nor_is_one_in_a_cell_written(code):
    text = exported(code)
    assert HUB not in text
    assert OPAQUE not in text


@pytest.mark.parametrize(
    ("name", "value"),
    [("eos_token", "end_of_sentence"), ("token", "end_of_sentence"), ("keys", OPAQUE)],
)
def test_a_string_that_only_looks_like_a_secret_is_kept_and_marked(name, value):
    text = exported(code := f"special = dict({name}={value!r})")
    assert f"\n{code}\n" in text
    assert f"{name} is written as it is" in text


def test_a_template_is_kept():
    code = """query = f"password='{word}'"; other = "password='%s'" """
    assert code.strip() in exported(code)


def test_the_script_stops_where_a_secret_is_removed_from_a_string():
    assert "raise SystemExit('cell has a secret in a string" in exported(f"h = f'{{rank}} {HUB}'")
    assert "SystemExit" not in exported(f"def f():\n    '{HUB}'  # {HUB}")


def test_the_notebooks_own_variable_is_named():
    assert 'x = os.environ["COMET_API_KEY"]' in exported(
        x=OPAQUE, environ={"COMET_API_KEY": OPAQUE}
    )


@pytest.mark.parametrize(
    "pushed",
    [
        {
            "pad_token": "<pad>",
            "eos_token": "endoftext",
            "token": "the",
            "tokens": ["hello", "you"],
        },
        {
            "delimiter_token": "|",
            "yes_token": "Yes",
            "row": {"token": "Washington", "pass": "first"},
        },
        {
            "model_key": "Llama-2-7b-chat-hf-int8",
            "pwd": "/content/drive",
            "m": "sk-learn-baseline-model",
        },
        {"sort_key": "length", "key": "input_ids", "revision": "a1" * 20, "max_token": 5},
        {
            "name": "distilbert/distilgpt2",
            "url": "https://example.org:80/a@b",
            "path": "/my/project",
            "pwd": "/home/a_folder_with_a_long_name",
        },
    ],
)
def test_ordinary_values_are_kept(pushed):
    text = exported(environ={"PWD": "/my/project", "SSH_AUTH_SOCK": "length"}, **pushed)
    assert [name for name, value in pushed.items() if f"{name} = {value!r}" not in text] == []
