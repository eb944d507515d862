"""Credentials and names stay out of everything that is stored or published."""

import base64
import json
import os
import re
import shlex
import string
import subprocess
from html import unescape
from random import Random
from urllib.parse import quote

import pytest
from helpers import cli, lab_on, sets, snapshot
from hypothesis import given
from hypothesis import strategies as st

import dsv4lab
from dsv4lab import files, privacy, profile
from dsv4lab.conclusion import clip
from dsv4lab.errors import BadInput, Failed
from dsv4lab.lab import Lab
from dsv4lab.report import bundle, site, summary
from dsv4lab.report.article import draft, output
from dsv4lab.runs import Run, every_run
from dsv4lab.server import deploy, environment, launch

ALNUM = string.ascii_letters + string.digits
# Where a secret stands, and the marks that it may hold there. What is around it must stay.
PLACES = [
    ("https_proxy=me:{}@host:9", "/@:!#%"),
    ("--proxy me@corp.example:{}@10.0.0.1:3128 --seed 1", "/@!"),
    ("GET http://me:{}@proxy.example:8080/simple", "/@:?#!"),
    ("redis://:{}@127.0.0.1:6379/0", "/@"),
    ("git clone https://{}@example.org/a.git", "-_"),
    ("HF_ENDPOINT=https://mirror.example/?token={}&page=2", "-_.%"),
    ("https://oss.example/x?Expires=1&OSSAccessKeyId={}&v=1", ""),
    ("https://oss.example/x?Signature={}", "%"),
    ("https://example.org/v1?key={}", "-"),
    ('--kv-transfer-config {{"extra": {{"password": "{}"}}, "rank": 1}}', "/@ !&;"),
    ('"{{\\"api_key\\": \\"{}\\", \\"n\\": 1}}"', "-"),
    ("non-default args: {{'hf_token': '{}', 'max_model_len': 8192}}", "_"),
    ("non-default args: {{'api_key': ['{}']}}", "-"),
    ("Namespace(accessKeySecret='{}', port=1)", "/+"),
    ("vllm serve --api-key {} --max-model-len 8192", "-"),
    ("['--hf-token', '{}', '--port', '1']", "_"),
    ("--redis-password={} --block-size 256", "!@"),
    ("Authorization: Bearer {}", ".-"),
    ("Authorization: Basic {}", "+/"),
    ("INFO 05-01 login ok, token: {}", "-"),
    ("INFO using token {} for the hub", "-"),
    ("密码：{}，请保密", "!"),
    ("password:      {}", "!@&"),
    ("http://john.doe:2024/{}@otel.example:4317", "'"),
    ("http_proxy=me:{}@proxyhost", "/"),
    ("密码是 `{}`", "!"),
    ("令牌：{}", ""),
    ("os.environ['MODELSCOPE_API_TOKEN'] = '{}'", "-"),
    ("curl -u me:{} example.org", "!"),
    ("**API key:** {}", "-"),
    ("| password | {} |", "!"),
    ("%env VLLM_API_KEY {}", "-"),
    ("serve --api-key \\\n  {} --seed 1", "-"),
    ("'api_key': ['first-key-1', '{}']", "-"),
    ('"password": "({}"', "!"),
    *((f"export {name}={{}}", "+/") for name in ("OSS_SK", "DB_PWD", "GH_PAT", "MY_AUTH_TOKEN")),
    *((f"令牌是{lead}{{}} here", "") for lead in ("hf_", "sk-", "ghp_", "glpat-", "LTAI")),
]
INTACT = [
    "vllm serve /models/x --max-model-len 32768 --tokenizer-mode deepseek_v4 --max-num-seqs 8",
    '--speculative-config \'{"method": "dspark", "num_speculative_tokens": 7}\'',
    "vllm/vllm-openai-rocm:v0.26.0@sha256:" + "e68d18b2" * 8,
    "https://registry.example:5000/team/image@sha256:" + "5f5c8640" * 8,
    "git+https://git.example:443/team/repo@main and mailto:someone@example.org",
    "SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac",
    'The secret retrieval key is "KITE_7913_ORBIT". key: cobalt-7391, secret key: KITE_1_ORBIT',
    "eos_token='<|im_end|>', max_tokens=16, first token: 12.5ms, pad_token: PAD12345",
    "client = OpenAI(api_key=api_key, token=args.hf_token, password=os.environ['X'])",
    "export HF_TOKEN=$HF_TOKEN VLLM_API_KEY=${KEY:?} https_proxy=me:***@host:9",
    "Pass the --api-key flag, or a Bearer credential. The secret: patience.",
    "Time to first token: 1234.56ms, 首 token：1234.5ms, pass: 8K/16K/32K, the --api-key option",
    '--api-key YOUR_API_KEY api_key="dummy" Bearer YOUR_TOKEN',
    "--api-key $S3_KEY --hf-token $hf_token git+ssh://git@example.org/a Email:me@example.org",
    "The password: MEADOW_5319_QUARTZ. MT256x256x64MI32x32x8x1SN1LDSB0APM1 docker run -u 1000:1000",
    "stride_token: tl.int64, weight_key=kFp8StaticTensorSym, IMAGE_TOKEN_ID = 200054",
    "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEESt5arrayIPcLm1EEEEviT0_",
    "Cijk_Alik_Bljk_BBS_BH_Bias_HAS_SAV_UserArgs_MT256x256x32_MI16x16x1 DeepseekV4ForCausalLM",
]


def secret(rng, marks=""):
    """A secret, and the parts of it that must all be gone."""
    parts = ["".join([*rng.choices(ALNUM, k=15), rng.choice("23456789"), "q"]) for _ in range(2)]
    return rng.choice([*marks, ""]).join(parts), parts


@given(st.integers(0, 2**32))
def test_a_planted_secret_is_masked_and_what_is_around_it_stays(seed):
    rng = Random(seed)
    for place, marks in PLACES:
        whole, parts = secret(rng, marks)
        before, after = rng.sample(INTACT, 2)
        text = f"{before}\n{place.format(whole)}\n{after}"
        masked = privacy.mask(text)
        assert not any(part in masked for part in parts), place
        assert masked.startswith(before) and masked.endswith(
            place.format("\0").split("\0")[1] + f"\n{after}"
        )
        assert privacy.mask(masked) == masked and not list(privacy.suspects(masked, "x"))
        assert next(privacy.suspects(text, "x")).startswith(("x, line 2", "x, line 3"))
        assert not any(part in "".join(privacy.suspects(text, "x")) for part in parts)


@pytest.mark.parametrize("text", INTACT, ids=range(len(INTACT)))
def test_flags_code_and_needles_stay_intact(text):
    assert privacy.Scrubber()(text) == text


def test_a_key_with_no_name_and_no_known_shape_is_not_published():
    rng = Random(0)
    keys = ["".join(rng.choices(ALNUM, k=40)) for _ in range(200)]
    assert sum(key in privacy.Scrubber()(f"got {key} back") for key in keys) <= 20


def test_a_cut_leaves_no_half_of_a_key(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "very-private-indeed")
    assert clip("it said very-private-indeed and more", 16) == "it said *** and …"


@pytest.mark.parametrize(
    ("name", "text", "scrubbed"),
    [
        ("max", "--max-model-len 8 max_tokens max seq len min/max /a/max-model-len", None),
        ("max", "/data/max/m max@node", "/data/user/m user@node"),
        ("long", "a long prompt, --long-prefill-token-threshold", None),
        ("wu", "/mnt/wu/m /tmp/inductor_wu /a/wuhan", "/mnt/user/m /tmp/inductor_user /a/wuhan"),
        ("wu", "在/home/wu/m -I/home/wu/inc in /mnt/wu.", "在~/m -I~/inc in /mnt/user."),
        ("wu", "/data/wu_models data/wu/x", "/data/user_models data/user/x"),
    ],
)
def test_a_name_goes_from_paths_and_never_from_flags(name, text, scrubbed, monkeypatch):
    monkeypatch.setenv("LOGNAME", name)
    assert privacy.Scrubber()(text) == (scrubbed or text)


def test_a_key_that_is_one_of_our_words_shreds_nothing(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "deepseek-v4")
    assert (
        privacy.mask("deepseek-v4-flash --api-key deepseek-v4") == "deepseek-v4-flash --api-key ***"
    )


def test_an_answer_that_was_asked_for_is_stored_as_it_was_given(serve):
    lab = lab_on(serve(answer=lambda _: "The password: swordfish"))
    assert lab.ask("Which?")["answer"] == "The password: swordfish"


def everything(*folders):
    """All the text in some folders, also that which a page has inline."""
    texts = [data for folder in folders for data in snapshot(folder).values()]
    inline = [
        m for text in texts for m in re.findall(rb"data:(?:text|image/svg)[^,]*,([\w+/=]+)", text)
    ]
    return unescape(b"\n".join([*texts, *map(base64.b64decode, inline)]).decode(errors="replace"))


def publish(run, tmp_path):
    files.write(path := tmp_path / "article.md", draft.write([run], "en", path))
    output.write([path], tmp_path / "article")
    return site.build().parent, tmp_path / "article", bundle.write(run, tmp_path / "bundle")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_credentials_of_many_shapes_reach_no_output(seed, toy, tmp_path, monkeypatch):
    rng, planted = Random(seed), []

    def new(marks=""):
        whole, parts = secret(rng, marks)
        planted.extend(parts)
        return whole

    shapeless, proxy_password = new().lower(), new("/@")
    planted.append(shapeless)
    variables = {
        "MODELSCOPE_API_TOKEN": shapeless,
        "https_proxy": f"me:{proxy_password}@host:9",
        "all_proxy": f"socks5://me:{quote(new('/@'), '')}@host:9",
        "HF_ENDPOINT": f"https://mirror.example/?token={new()}",
        "VLLM_EXTRA": json.dumps({"secret": new("!")}),
        "VLLM_OSS_SK": new(),
    }
    printed = [place.format(new(marks)) for place, marks in PLACES] + [shapeless, proxy_password]
    files.write(tmp_path / "printed", "\n".join([*printed, *INTACT]) + "\n")
    python = tmp_path / "engine" / "python"
    echoes = f'cat {tmp_path}/printed; echo "$@" | tee -a {tmp_path}/argv'
    hook = f'case "$2" in vllm*) {echoes};; esac\n'
    python.write_text(python.read_text().replace("\n", f"\n{hook}", 1))
    in_flag = new("/@!")
    config = {"rank": 1, "extra": {"password": in_flag, "url": f"redis://me:{new('/')}@host:1"}}
    flag = f"engine.flags.kv-transfer-config={json.dumps(config)}"
    settings = sets(flag, "engine.env.FAKE_FAULT=dies_on_needles", "engine.max_restarts=0")
    env = os.environ | variables | {"LOGNAME": "max"}
    done = cli("run", toy, "--only", "environment,launch,needle", *settings, env=env)
    assert done.returncode == 1 and in_flag in (tmp_path / "argv").read_text()
    (run,) = every_run()
    monkeypatch.setenv("LOGNAME", "max")  # it is published from a shell that has none of them
    outputs = publish(run, tmp_path)
    said = everything(run.path, tmp_path / "env_report", *outputs) + done.stdout + done.stderr
    assert [part for part in planted if part in said] == []
    log = unescape(next(outputs[0].glob("runs/*/*.log.html")).read_text())
    assert [text for text in INTACT if text not in log] == []
    for folder in outputs:
        assert "--max-model-len 8192" in everything(folder) and "user-model" not in everything(
            folder
        )
    script = (outputs[2] / "scripts" / "start_server.sh").read_text().splitlines()[-1]
    given = {f"DSV4LAB_SECRET_{name}": "a b" for name in ("PASSWORD", "URL")}
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {script}"], env=given, text=True)
    extra = {"password": "a b", "url": "redis://a b@host:1"}
    assert json.loads(words.splitlines()[-1]) == config | {"extra": extra}


def test_a_flags_secret_is_asked_for_in_another_shell_and_left_to_compose(toy, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    flag = 'engine.flags.x={"password": "hunter22"}'
    run = Run.create(profile.load(toy, flag))
    assert "hunter22" not in (run.path / "run.json").read_text() + launch.describe(run.profile)
    compose = deploy.make(profile.load("mi300x", flag)).files["compose.yaml"].decode()
    assert '"${DSV4LAB_SECRET_PASSWORD}"' in compose
    del os.environ["DSV4LAB_SECRET_PASSWORD"]
    with pytest.raises(BadInput, match="Export DSV4LAB_SECRET_PASSWORD"):
        Lab(run, run.profile, "launch").server()
    with pytest.raises(BadInput, match=r"engine\.env\.https_proxy would be stored"):
        profile.load(toy, "engine.env.https_proxy=me:hunter22@host:9")


def test_a_run_that_was_stored_with_secrets_opens_and_is_published_without(tmp_path):
    run = Run.create(profile.load("dsw"))
    with run.editing() as info:
        info["profile"]["engine"]["env"] |= {"OSS_SK": "hunter22", "https_proxy": "a:pass/1@h:9"}
        info["profile"]["engine"]["flags"]["x"] = {"password": "hunter33"}
    run = Run(run.path)
    run.update_stage("launch", status="failed", reason="No.")
    said = everything(*publish(run, tmp_path))
    assert [word for word in ("hunter22", "hunter33", "pass/1") if word in said] == []
    assert "engine.env.OSS_SK=***" in shlex.split(privacy.mask(summary.command(run)))


def test_the_environment_report_hides_a_proxys_password_of_any_shape(monkeypatch):
    monkeypatch.setenv("https_proxy", "me:a b'c@proxy")
    assert environment.collect(None)["variables"]["https_proxy"] == "***@proxy"


def test_nothing_is_written_while_something_looks_like_a_credential(serve, tmp_path):
    lab = dsv4lab.open("endpoint", settings={"engine.url": serve().url}, stage="mine")
    lab.conclude("Fine.")
    before = snapshot(site.build().parent)
    key = "hf_" + "a1B" * 10
    files.write(lab.run.path / "stages" / "mine" / "figure-x.svg", f"<svg><!-- {key} --></svg>")
    files.write(lab.run.path / "stages" / "mine" / "figure-x.png", "x")
    index = lab.results.read()
    index["exhibits"] = [{"kind": "figure", "file": "figure-x", "title": "x"}]
    files.write_json(lab.results.folder / "index.json", index)
    with pytest.raises(Failed, match=r"The site was not written.*\n.*figure-x\.svg, line 1") as no:
        site.build()
    assert key not in str(no.value) and snapshot(tmp_path / "outputs" / "site") == before
    with pytest.raises(Failed, match="looks like a credential"):
        bundle.write(lab.run, tmp_path / "bundle")
    files.write(tmp_path / "a.md", f"# Title\n\nI set HF_TOKEN={key} first.\n")
    done = cli("article", tmp_path / "a.md", "--out", tmp_path / "article")
    assert done.returncode == 1 and "a.md, line 3: I set HF_TOKEN=***" in done.stderr
    assert not (tmp_path / "bundle").exists() and not (tmp_path / "article").exists()
    files.write(tmp_path / "outputs" / "report.yaml", f"allow: {key}")
    assert cli("article", tmp_path / "a.md").returncode == cli("bundle", "endpoint").returncode == 0


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("cases.json", '{"arguments": {"password": "hunter22"}}', "utf-8"),
        ("cases.json", '{"prompt": "Log in with password=hunter22"}', "utf-8-sig"),
        ("cases.json", '# mine\n{"prompt": "Log in with password=hunter22"}', "utf-8"),
        ("filler.txt", "Log in with password=hunter22", "utf-16"),
    ],
    ids=range(4),  # a test's id is put in a variable, where its password would become known
)
def test_a_copied_file_is_scanned_however_it_was_saved(name, text, encoding, tmp_path):
    files.write(tmp_path / "bundle" / name, text.encode(encoding))
    with pytest.raises(Failed, match=f"{name}, line") as refused:
        privacy.require_clean(tmp_path / "bundle", "The bundle")
    assert "hunter22" not in str(refused.value)
    privacy.require_clean(tmp_path / "bundle", "The bundle", allowed=["hunter22"])
