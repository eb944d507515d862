"""A small overlay pack, laid out like the MI300X study's."""

import hashlib

import yaml

from dsv4lab.patches import images, study_pack

SITE = "/usr/local/lib/python3.12/dist-packages"
MOE, AITER, _ = study_pack.DEFECTS
(DIGEST,) = images.BY_DIGEST
NIGHTLY = images.BY_DIGEST[DIGEST]["vllm"]
TABLE = "gfx,cu_num,M,N,K\ngfx942,304,1,2,3\n"


def write_pack(
    folder, image=f"vllm/vllm-openai-rocm@{DIGEST}", more=(), moe="moe = 1\n", **service_keys
):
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
        "patches/moe.py": moe,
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
