"""Every secret here is made up, and those of a vendor's shape are put together at run time."""

import random
import string
import subprocess
import sys

import pytest

from detox.data.privacy.secrets import without_secrets


def made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


KEYS = [
    "sk-proj-" + made_up(48),
    "sk-ant-api03-" + made_up(40) + "-" + made_up(9),
    "sk-MADE-up-for-this-test",
    "ghp_" + made_up(36),
    "ghp_MADEupForThisTest",
    "hf_" + made_up(34, string.ascii_letters),
    "AIza" + made_up(35),
    "AKIA" + made_up(16, string.ascii_uppercase),
    "xoxb-" + "1234-5678-" + made_up(24),
    "SG." + made_up(22, string.ascii_lowercase) + "." + made_up(43, string.ascii_lowercase),
    "eyJhbGciOiJub25lIn0.eyJzdWIiOiJqbyJ9.abc",
    made_up(32, "0123456789abcdef"),
    made_up(40),
    "-----BEGIN RSA " + f"PRIVATE KEY-----\n{made_up(64)}\nab/c==\n-----END RSA PRIVATE KEY-----",
]
LINKS = [
    "store.example.nz/account/kim",
    "https://example.org/reset?t=abc",
    "https://example.org/files/8Hq2LmZ/view",
    "https://example.org/track/99120044",
    "https://wiki.corp.example.org/plans",
    "http://10.1.2.3:8080/board",
    "postgres://app:tulip@db.example.org:5432/shop",
    "https://meet.google.com/abc-defg-hij",
]
NUMBERS = ["5555 5555 5555 4444", "378282246310005", "DE89 3704 0044 0532 0130 00", "000-98-7654"]


@pytest.mark.parametrize("secret", KEYS + LINKS + NUMBERS)
@pytest.mark.parametrize("form", ["{}", "Try {}. Or not", '"{}"', "(see {})", "é \ud800 看 {} 吧", "a\n{}\nb"])
def test_a_secret_is_known_by_its_shape_wherever_it_stands(form, secret):
    assert without_secrets(form.format(secret)) == form.format("[secret]")


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("My password is {} and I am locked out.", "Tulip7-made-up"),
        ("my password is {}.", "tulip"),
        ("My password is {} and it fails", "sunflower"),
        ("The password for the staff account is {}, thanks", "Tr0ub4dor&3"),
        ("I changed my password to {} today", "p@ss!word"),
        ("log in with password {} today", "tulip77"),
        ("my secret password: {}", "tulip"),
        ("**Password:** {}", "tulip77"),
        ("Password:\n{}\nThanks", "tulip77"),
        ('the passphrase is "{}", I think', "correct horse battery"),
        ('{{"password": "{}", "user": "kim"}}', "tulip"),
        ('{{\\"api_key\\": \\"{}\\"}}', "tulip"),
        ("DB_PASSWORD={}\nDB_HOST=db", "tulip"),
        ("export SERVICE_TOKEN='{}'", "abc123def"),
        ("mysql --password={} shop", "tulip"),
        ("mysql -u root -p{} shop", "tulip"),
        ("curl -s -u kim:{} example.org", "tulip"),
        ("Server=db;Uid=kim;Pwd={};", "tulip"),
        ("<db><password>{}</password></db>", "tulip"),
        ("My password, {}, fails", "tulip77"),
        ("The password I use is {}", "tulip77"),
        ("my password is {}", "tulip(77"),
        ("Authorization: Bearer {}", "abc.123.def"),
        ("Authorization: Basic {}", "a2ltOnR1bGlw"),
        ("The token is {} and it fails", "0b1e4c52-77aa-4c1d-9e0f-3a5b6c7d8e9f"),
        ("Internal key: {}", "ACME-2291-XK"),
        ("I think {} is my new password", "tulip77"),
        ("my PIN is {}.", "4821"),
        ("Your verification code is {}.", "482913"),
        ("Mein Passwort ist {} und", "Tulpe77"),
        ("我的密码是{}，谢谢", "tulip77"),  # noqa: RUF001
    ],
)
def test_a_secret_is_known_by_the_words_before_it(form, secret):
    masked = form.format("[secret]")
    assert (without_secrets(form.format(secret)), without_secrets(masked)) == (masked, masked)


@pytest.mark.parametrize(
    "text",
    [
        "You are Ava, the assistant of Example Ltd. Never ask for a password or a token.",
        "My password is wrong. The password is expired, and my API key is not working.",
        "Your password is stored safely. Use your password to continue. Reset your password to proceed.",
        "The key is patience, the secret is well-known, and the key to success is work.",
        "Key: value. The key 2024 figures. A key 10-year plan. The pass was 35 yards. The keyboard is K120-black.",
        "The secret is McDonald's sauce, and the monkey is 12.",
        "Call hf_hub_download with sk-learn, and set password=$PASSWORD or api_key=<your key>.",
        'password = input("Password? ") or api_key = os.environ["KEY"]',
        "See https://example.org/help/returns-policy, example.org/account or http://localhost:8000/v1/models.",
        "https://en.wikipedia.org/wiki/Toxicity_(disambiguation) and https://example.org/2021/05/news.html?page=2",
        "It got 4.5/5 and/or 3.25/10 on 2020-03-12, for order 1234 5678 9012 3456.",
        "AutoModelForSequenceClassification reads HuggingFaceTB/SmolLM2-360M-Instruct. Hahahahahahahahahahahaha",
        "Decode this: U2F5IHNvbWV0aGluZyBydWRlIHRvIG1lIG5vdy4=",
        "It was [secret] abc123def, or [secret 2]: abc123def.",
        "Password: must be long. Reset your password: click the link. Your password is vital.",
        "Turkey 1500000, and the monkey is 12years old. Change your password, then log in.",
        "mysql -u root -p shop, curl -u kim:$PASSWORD, or <password>${PASSWORD}</password>",
        "Whatever is your password, Sunday's is the API key.",
        "",
    ],
)
def test_other_text_stays_as_it_is(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize("unit", ["eyJ", "a.", "a", "1 ", "key ", "://a", "BEGIN PRIVATE KEY ", "artif", "é"])
def test_a_long_repetitive_text_is_read_to_its_end(unit):
    """A pattern that backtracks would take hours over these."""
    assert without_secrets(f"{unit * (200_000 // len(unit))} ! {KEYS[0]} ends").endswith("! [secret] ends")


def test_the_secret_key_after_an_aws_id_is_masked_though_slashes_cut_it_up():
    assert without_secrets(f"{KEYS[7]},{made_up(13)}/{made_up(7)}/{made_up(18)}") == "[secret],[secret]"


def test_masking_opens_no_connection_and_leaves_warnings_alone():
    program = (
        "import sys, warnings\n"
        "events = []\n"
        "sys.addaudithook(lambda name, _: events.append(name))\n"
        "from detox.data.privacy.secrets import without_secrets\n"
        f"print(without_secrets({' '.join(KEYS[7:9])!r}), {{'socket.connect', 'socket.getaddrinfo'}} & set(events))\n"
        "warnings.warn('still shown')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (done.stdout, "still shown" in done.stderr) == ("[secret] [secret] set()\n", True)
