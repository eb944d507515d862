import hashlib

import pytest
import wheels
import yaml
from packaging.version import Version

from dsv4lab import files, patches, profile
from dsv4lab.errors import BadInput
from dsv4lab.patches import pack, status
from dsv4lab.server import patching

SITE = "/usr/local/lib/python3.12/dist-packages"
MOE, AITER, _ = pack.KNOWN["defects"]
(DIGEST,) = pack.IMAGES
NIGHTLY = pack.IMAGES[DIGEST]["vllm"]
TABLE = "gfx,cu_num,M,N,K\ngfx942,304,1,2,3\n"


@pytest.fixture
def nightly(tmp_path):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter" / "__init__.py").touch()
    roots = {"vllm": wheels.vllm("0.26.0") / "vllm", "aiter": tmp_path / "aiter"}
    return patches.Install(Version(NIGHTLY), roots)


def write_pack(folder, image=f"vllm/vllm-openai-rocm@{DIGEST}", more=(), **service_keys):
    volumes = [
        "./cache:/root/.aiter",
        f"./patches/moe.py:{SITE}/{MOE}:ro",
        {"type": "bind", "source": "./patches/mqa.py", "target": f"{SITE}/{AITER}"},
        "./tuning/gemm.csv:/opt/tables/gemm.csv:ro",
        *more,
    ]
    service = {"image": image, "volumes": volumes, "environment": ["TABLE=/opt/tables/gemm.csv"]}
    service |= service_keys
    contents = {
        "patches/spare.py": "spare = 1\n",
        "patches/moe.py": "moe = 1\n",
        "patches/mqa.py": "mqa = 1\n",
        "tuning/gemm.csv": TABLE,
    }
    contents["compose.yaml"] = yaml.safe_dump({"services": {"inference": service}})
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    sums = [f" {hashlib.sha256(t.encode()).hexdigest()}  {n}\r\n" for n, t in contents.items()]
    (folder / "SHA256SUMS").write_text("".join(sums))
    return folder


def test_a_packs_file_replaces_our_patch_to_it(nightly, tmp_path):
    supplied = pack.read(write_pack(tmp_path / "pack"), nightly, "gfx942", 304)
    planned = status.survey(nightly, "gfx942", pack=supplied)
    out = status.build(planned, tmp_path / "out").path
    assert [(out / path).read_text() for path in (MOE, AITER)] == ["moe = 1\n", "mqa = 1\n"]
    assert (out / "aiter" / "__init__.py").is_symlink()
    by = [planned.built[id] for id in ("bitmatrix_mask", "gemm_tuning_tables", "kv_load_fence")]
    assert by == ["pack", "pack", "ours"]
    assert patching.variables(planned, {}, out)["TABLE"] == str(out / "tuning" / "gemm.csv")
    assert ["swiglu_limit" in supplied.warnings[0], "2 GiB" in supplied.warnings[1]] == [True, True]


def test_whatever_is_not_applied_is_named(nightly, tmp_path):
    folder = write_pack(
        tmp_path / "pack",
        more=["./apply-fix.py:/opt/apply-fix.py:ro"],
        environment={"PYTHONHASHSEED": "0", "VLLM_ROCM_USE_AITER": "1", "MY_TOKEN": "abcdefgh"},
        command=[
            *("/model", "--port", "1", "--block-size", "256", "--max-model-len", "524288"),
            *("--trust-remote-code", "--enable-lora", "--no-enable-auto-tool-choice"),
            *(
                "--speculative-config.method=dspark",
                "--speculative-config.num-speculative-tokens=5",
            ),
        ],
    )
    (folder / "apply-fix.py").touch()
    loaded = profile.load("mi300x", {"patches.pack": folder, "patches.compute_units": 304})
    warnings = patching.survey_of(nightly, loaded.patches, None, loaded.engine).pack.warnings
    assert [line.rpartition("not applied: ")[2] for line in warnings if "not applied" in line] == [
        "apply-fix.py.",
        "spare.py.",
        "MY_TOKEN=***, PYTHONHASHSEED=0.",
        "--max-model-len, --enable-lora, --no-enable-auto-tool-choice, "
        "--speculative-config.num-speculative-tokens.",
    ]


def test_an_aiter_from_source_keeps_its_kernels_sources_beside_it(nightly, tmp_path):
    sources = ("csrc/a.cu", "hsa/gfx942/a.co", "3rdparty/composable_kernel/a.hpp")
    for name in sources:
        files.write(tmp_path / name, name)
    supplied = pack.read(write_pack(tmp_path / "pack"), nightly, "gfx942", 304)
    out = status.build(status.survey(nightly, "gfx942", pack=supplied), tmp_path / "out").path
    assert tuple((out / name).read_text() for name in sources) == sources


@pytest.mark.parametrize(
    ("changes", "units", "message"),
    [
        ({"image": "vllm/vllm-openai-rocm:v0.20.1"}, 304, "made for vLLM 0.20.1"),
        ({"image": "some/image@sha256:00"}, 304, "version is not known"),
        ({}, 80, "tuned for 304 compute units, and this GPU has 80"),
        ({"more": [f"../outside.py:{SITE}/vllm/a.py"]}, 304, "leaves the pack"),
        ({"more": [f"./link.py:{SITE}/vllm/a.py"]}, 304, "leaves the pack"),
        ({"more": [f"./patches/moe.py:{SITE}/vllm/../../a.py"]}, 304, "not inside a package"),
        ({"more": [f"./patches/moe.py:{SITE}/sitecustomize.py"]}, 304, "not inside a package"),
        ({"more": [f"./patches/new.py:{SITE}/vllm/a.py"]}, 304, "does not list"),
    ],
)
def test_a_pack_that_does_not_fit_is_refused(nightly, tmp_path, changes, units, message):
    folder = write_pack(tmp_path / "pack", **changes)
    (folder / "link.py").symlink_to(tmp_path / "outside.py")
    with pytest.raises(BadInput, match=message):
        pack.read(folder, nightly, "gfx942", units)


def test_an_edited_file_fails_its_checksum(nightly, tmp_path):
    folder = write_pack(tmp_path / "pack")
    (folder / "patches" / "moe.py").write_text("moe = 2\n")
    with pytest.raises(BadInput, match=r"patches/moe\.py differs"):
        pack.read(folder, nightly, "gfx942", 304)
