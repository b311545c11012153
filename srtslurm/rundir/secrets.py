"""The one rule for what a secret is, wherever it stands: in a variable, a flag, a command or a message."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping

MASK = "***"

# In a name, these always mean a credential, even run together with another word, as in PGPASSWORD.
_CREDENTIAL = re.compile(r"(passw(or)?d|passphrase|secrets?|credentials?|apikey|(auth|access|api)token|authorization)$")
# These have other meanings too, above all in a language model's settings.
_AMBIGUOUS = {"token", "key", "auth", "pass", "pat", "pwd", "pw", "jwt", "cookie", "creds"}
_OF_A_CREDENTIAL = {
    *("api", "access", "auth", "admin", "bearer", "client", "private", "license", "refresh", "session", "subscription"),
    *("hf", "hub", "gh", "github", "gitlab", "ngc", "wandb", "openai", "registry"),
}
_OF_SOMETHING_ELSE = {"eos", "bos", "pad", "unk", "stop", "end", "start", "first", "per", "max", "public"}
# A name that ends in one of these says something about a credential, and does not hold it.
_ABOUT = {
    *("file", "path", "dir", "sock", "url", "uri", "endpoint", "host", "id", "name", "user", "username", "env", "var"),
    *("type", "mode", "method", "backend", "format", "algo", "dtype", "policy", "prefix", "provider", "helper"),
}

_STAND_IN = re.compile(
    r"|true|false|yes|no|on|off|none|null|auto|empty|dummy[\w-]*|not[-_]\w+|placeholder[\w-]*|\*+"
    r"|\$\w+|\$[{(].*|<<\w+:[\w.-]+>>|\{[\w-]+\}"  # a reference to a value that is given elsewhere
    r"|(~|\.{1,2}|(?-i:/[a-z]+))/[\w./@-]+",  # the path of a file that holds it
    re.IGNORECASE | re.DOTALL,
)
_NUMBER = re.compile(r"-?[\d.]+")

# In each of these, the first group is the secret.
_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"(?<![\w-])(hf_[A-Za-z0-9]{20,}|(?:gh[pousr]|github_pat)_\w{20,}|(?:sk|nvapi|glpat|xox[abp])-[\w-]{20,})",
        r"(?<![\w-])(A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\]+(?:-----END [A-Z ]+-----)?)",
        r"://[^/@\s:]{0,200}:([^/\s'\"]{1,500})@(?!sha256:)",  # a URL's password
        r"https?://([\w-]{16,500})@",  # a token in place of its user
        r"(?i)[?&](?:[\w-]{0,40}signature|sig|key|auth)=([^&\s'\"#]{8,})",
        r"(?i)\bbearer(?: +|%20)([\w.~+/=-]{8,})",
        r"(?i)\bauthorization['\"]?\s?[=:]\s?['\"]?(?:basic|token)(?: +|%20)([\w.~+/=-]{8,})",
        r"(?<!\S)(?:-u|--user)[= ]['\"]?[A-Za-z$][\w.@-]{0,200}:(?!\d+\b)([^\s'\"]{8,})",
    )
]
# NAME=VALUE, "name": "value" and --name VALUE. It looks ahead for the value, which may hold a further pair.
_PAIR = re.compile(
    r"""(?<![\w-])(?:([A-Za-z][\w-]{1,80})\\?['"]?(?:=|: ?)|--?([A-Za-z][\w-]{1,80})(?:=| +(?!-)))"""
    r"""(?=\\?"([^"\\]{1,500})\\?"|'([^']{1,500})'|([^\s,;&'"\\]{1,2000}))"""
)
_SCHEME = re.compile(r"(bearer|basic|token)( |%20|$)", re.IGNORECASE)
# Nearly all text has none of these, and is passed over in one quick search.
_HINT = re.compile(
    r"hf_|gh[pousr]_|_pat|sk-|nvapi-|glpat-|xox|a[ks]ia|eyj|@|sig|-u|token|key|auth|pass|pw|secret|cred|jwt|cookie|bearer"
)
_SHORTEST_IN_TEXT = 8  # a shorter word after a name is more likely to be prose


@functools.lru_cache(maxsize=4096)
def is_secret(name: str, value: str) -> bool:
    """Whether a variable is a secret or holds one, going by its name and its value."""
    return is_credential(name.upper(), value) or bool(find(value))


def in_variable(name: str, value: str) -> list[str]:
    """The texts to mask for one variable: its value if that is a credential, and any secret within it."""
    if is_credential(name.upper(), value):
        return [value, *find(value)]
    return find(value)


def in_environment(variables: Mapping[str, str]) -> set[str]:
    return {text for name, value in variables.items() for text in in_variable(name, value)}


def find(text: str) -> list[str]:
    """The secrets within a command, a URL or a message."""
    return [text[start:end] for start, end in _spans(text)]


def redact(text: str) -> str:
    """The text with a mask in place of each secret within it."""
    parts = []
    position = 0
    for start, end in sorted(_spans(text)):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join(parts) + text[position:]


@functools.lru_cache(maxsize=4096)
def is_credential(name: str, value: str) -> bool:
    """Whether the name says that the whole value is a secret. A name in capitals is a variable's, and else a flag's."""
    words = re.findall(r"[a-z]+", name.lower())
    if not words or words[-1] in _ABOUT or name in ("PWD", "OLDPWD") or _STAND_IN.fullmatch(value):
        return False
    if any(_CREDENTIAL.search(word) for word in words):
        return not _NUMBER.fullmatch(value) or len(value) > 3  # a short number is a switch or a count
    if _NUMBER.fullmatch(value):
        return False
    for index, word in enumerate(words):
        before = words[index - 1] if index else ""
        if word not in _AMBIGUOUS or before in _OF_SOMETHING_ELSE:
            continue
        if not (name.isupper() or before in _OF_A_CREDENTIAL or words in (["token"], ["cookie"])):
            continue
        if index == len(words) - 1 or _looks_random(value):  # HF_TOKEN, or HF_TOKEN_READ with a value to match
            return True
    return False


def _looks_random(value: str) -> bool:
    has_digit = any(char.isdigit() for char in value)
    has_both_cases = value not in (value.lower(), value.upper())
    return len(value) >= 12 and " " not in value and (has_digit or has_both_cases)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    if not _HINT.search(text.lower()):
        return
    for form in _FORMS:
        for match in form.finditer(text):
            if not _STAND_IN.fullmatch(match[1]):
                yield match.span(1)
    for match in _PAIR.finditer(text):
        name = match[1] or match[2]
        group = match.lastindex or 0
        value = match[group]
        is_long = len(value) >= _SHORTEST_IN_TEXT or ("passw" in name.lower() and ":" not in match[0])
        if is_long and not _SCHEME.match(value) and is_credential(name, value):
            yield match.span(group)
