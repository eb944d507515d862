"""Finds credentials in text: by their shape, by their place in a URL, or by their name."""

import re
from collections.abc import Iterator

Span = tuple[int, int]
SECRET_NAME = re.compile(
    r"(^|[_-])(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|COOKIE|AUTH)([_-]ID)?$"
    r"|SECRET|PASSWORD|PASSPHRASE|API[_-]?KEY|ACCESS[_-]?KEY"
    # AK and SK are the two halves of a cloud's access key. PWD alone is the working folder.
    r"|(^|[_-])(AK|SK|SIG|SIGNATURE|AUTHORIZATION)$|[_-](PWD|PAT)$",
    re.IGNORECASE,
)
# Whatever follows one of these is a credential. After another secret name it must look like one.
SURE_NAME = re.compile(
    r"passw|passphrase|secret|credential|authorization|(api|access|private)[_-]?key|密"
    r"|(hf|hub|api|access|auth|bearer|refresh|session|security)[_-]?token",
    re.IGNORECASE,
)
A_MODELS_TOKEN = re.compile(r"(?i)(^|[_-])(eos|bos|pad|unk|stop|first|last|next|per)[_-]token$")
SHAPES = re.compile(
    r"""\b(?:hf_[A-Za-z0-9]{20,} | sk-[\w-]{20,} | ms-[0-9a-f-]{36} | gh[pousr]_[A-Za-z0-9]{30,}
      | github_pat_\w{30,} | (?:glpat|xox[abprs])-[\w-]{20,} | (?:AKIA|ASIA)[A-Z0-9]{16}\b
      | LTAI[A-Za-z0-9]{12,} | (?:AIza|pypi-Ag)[\w-]{30,} | eyJ[\w-]{8,4096}+\.[\w-]{8,}\.[\w-]*)
    | (?<=Bearer\ )(?![a-z]+\b)[\w.~+/=-]{8,}
    | -----BEGIN\ [A-Z ]{0,20}PRIVATE\ KEY-----[\w\s+/=\\:,]*(?:-----END[A-Z ]+-----)?""",
    re.VERBOSE | re.ASCII,
)
# A password may hold / and @, so it ends at the last @. A port with a path is no password.
PASSWORD = r"""(?:(?!://)[^\s'"<>]){1,256}"""
LOGIN = re.compile(
    rf"""(?<=://)(?!(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\w:]+\]):\d{{1,5}}[/?\#])
         [^\s/:'"<>]{{0,128}}:{PASSWORD}(?=@(?!sha256:)[\w\[])
    | (?<=://)[^\s/@'"<>]{{1,512}}(?=@)
    | (?<![\w/:@.\\%-])(?!mailto:)[\w.\\%@-]{{1,128}}+:(?!//){PASSWORD}
         (?=@(?!sha256:)(?:[\w.-]+:\d|[\w.-]+\.[a-z]{{2,}}\b|(?:\d+\.){{3}}\d))""",
    re.VERBOSE | re.ASCII,
)
HIDDEN = re.compile(r"([^:]*:)?(\*{3,}|\$\{\w+\}|\$[A-Z_]+)")
NAMED = re.compile(
    r"""(?=[ktspca密])(?:key|token|secret|pass(?:w(?:or)?d|phrase)?|pwd|pat|credentials?|cookie
          |[as]k|auth(?:orization)?|sig(?:nature)?|密码|密钥)(?:[_-]?id)?
        (?=(?P<between>\\{0,3}["']?(?:[ ]{0,3}[=:：][ ]{0,3}|,[ ]?(?=\\?["'])|[ ](?:is[ ])?)))""",
    re.VERBOSE | re.IGNORECASE,
)
VALUE = re.compile(
    r"""\[?(?P<quote>\\{0,3}["'])?(?:(?:Bearer|Basic|token)[ ])?+
        (?P<value>(?(quote)(?:(?!(?P=quote))(?:\\.|[^\\\n])){1,4096}+(?=(?P=quote))
                  |[^\s'"`<>,;&\\\u3000-\u303f\uff00-\uffef]{1,4096}))""",
    re.VERBOSE,
)
NAME_BEFORE = re.compile(r"(?i:api |access )?[?&]?[\w-]*\Z", re.ASCII)
NO_SECRET = re.compile(
    r"""(?i:none|null|true|false|empty|required|missing|invalid|expired|redacted|unset)\W*
    | (?:\*\*\*|\$\{|\$\(|[<{(\[|]|--).* | \$[A-Z_]+\W* | [x.*…]+\W* | [a-z]{,4}\W* | .{,3}
    | [^\x00-\x7f]+.*""",
    re.VERBOSE,
)
CODE = re.compile(r"[A-Za-z_][\w.]*[(\[].*|(?:[A-Za-z_]*_[A-Za-z_]*|[a-z_]+\.[a-z_][a-z_\d.]*)\W*")
LONG_WORD = re.compile(r"(?<![\w+/=-])(?!_Z)[\w-]{24,512}(?![\w+/])", re.ASCII)


def is_secret(name: str) -> bool:
    """Whether a variable or a setting of this name would hold a secret."""
    return bool(SECRET_NAME.search(name))


def _is_sure(name: str, variable: bool) -> bool | None:
    """Whether all that follows this name is a credential. None if nothing is."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", name)
    if name.startswith(("?", "&")):  # in a URL's query
        return is_secret(name[1:]) or None
    if A_MODELS_TOKEN.search(name) or not (is_secret(name) or "密" in name):
        return None
    if SURE_NAME.search(name) or (variable and name.isupper() and "_" in name):
        return True
    return None if name.lower().endswith("key") else False  # a needle's, or a mapping's


def _fits(value: str, sure: bool | None) -> bool:
    if sure is None or NO_SECRET.fullmatch(value):
        return False
    mixed = re.search(r"\d", value) and re.search("[A-Za-z]", value) and " " not in value
    return sure or bool(mixed and len(value) >= 8) or (len(value) >= 20 and value.isalpha())


def names_one(name: str, value: str) -> bool:
    """Whether this value, given under this name, is a credential."""
    return _fits(value, _is_sure(name, variable=True))


def _named(text: str) -> Iterator[Span]:
    done = 0
    for found in NAMED.finditer(text):
        start, between = found.start(), found["between"]
        assigned = bool(between.strip(" is,'\"\\"))
        if start < done or not (assigned or text[start - 1 : start] in "- "):
            continue
        before = NAME_BEFORE.search(text[max(start - 40, 0) : start])
        name = f"{before and before[0]}{found[0]}"
        sure, is_flag = _is_sure(name, " =" not in between), name.startswith("--")
        if sure is None or not (given := VALUE.match(text, found.end("between"))):
            continue
        value, is_password = given["value"], "passw" in name.lower()
        if not (assigned or is_flag):  # as in "using token 5f3a..."
            spoken = re.fullmatch(r"(?i)token|(api|access) key", name)
            sure = False if spoken and re.match(r"[\w.+/=-]{12}", value, re.ASCII) else None
        elif not (given["quote"] or is_flag or name[0] in "?&"):
            is_code = CODE.fullmatch(value[:200]) or value.rstrip(")").lower() in name.lower()
            is_prose = between != "=" and re.fullmatch(r"[A-Za-z]{,15}\W*", value)
            if (is_code or is_prose) and (
                not is_password or re.match(r"[\w.]*passw|[a-z_.]+[(\[]", value)
            ):
                continue
        if _fits(value, sure):
            done = given.end("value")
            yield given.span("value")


def find(text: str) -> list[Span]:
    """Where the text holds a credential. The places may overlap."""
    if len(text) < 8:
        return []
    patterns = (SHAPES, LOGIN) if "@" in text else (SHAPES,)
    found = [m.span() for pattern in patterns for m in pattern.finditer(text)]
    return [*(span for span in found if not HIDDEN.fullmatch(text, *span)), *_named(text)]


def random_words(text: str) -> Iterator[Span]:
    """Long words that mix capitals, small letters and digits by chance, as generated keys do.

    A hash has no capitals, and a name in code changes between the three far less often.
    """
    for found in LONG_WORD.finditer(text):
        for part in re.findall(r"[A-Za-z0-9]{24,}", found[0]):
            runs = [re.findall(kind, part) for kind in ("[A-Z]+", "[a-z]+", r"\d+")]
            if all(runs) and len(runs[0]) >= 4 and sum(map(len, runs)) >= len(part) / 2:
                yield found.span()
