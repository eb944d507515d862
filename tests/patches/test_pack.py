import hashlib

import pytest
import wheels
from packaging.version import Version
from packs import AITER, MOE, NIGHTLY, SITE, write_pack

from dsv4lab import patches, profile
from dsv4lab.base import files
from dsv4lab.errors import BadInput
from dsv4lab.patches import Source, assessment, building, pack, sources, study_pack
from dsv4lab.patches.catalogue import SPARSE_OPS
from dsv4lab.server import patching


@pytest.fixture
def nightly(tmp_path):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter" / "__init__.py").touch()
    roots = {"vllm": wheels.vllm("0.26.0") / "vllm", "aiter": tmp_path / "aiter"}
    return patches.Install(Version(NIGHTLY), roots)


def planned_with(nightly, folder, units=304, **contents):
    supplied = pack.read(write_pack(folder, **contents), nightly, "gfx942", units)
    return sources.survey(nightly, "gfx942", pack=supplied)


def test_a_packs_file_that_has_the_fix_replaces_our_patch_to_it(nightly, tmp_path):
    mended = sources.survey(nightly, "gfx942").files[MOE].decode() + "# of the pack\n"
    planned = planned_with(nightly, tmp_path / "pack", moe=mended)
    out = building.build(planned, tmp_path / "out").path
    assert [(out / path).read_text() for path in (MOE, AITER)] == [mended, "mqa = 1\n"]
    assert (out / "aiter" / "__init__.py").is_symlink()
    by = [planned.built[id] for id in ("bitmatrix_mask", "gemm_tuning_tables", "kv_load_fence")]
    assert by == ["pack", "pack", "ours"]
    assert patching.variables(planned, {}, out)["TABLE"] == str(out / "tuning" / "gemm.csv")
    assert assessment.known_defects(planned) == []
    silu, offsets = assessment.in_doubt(planned)  # neither file is one whose checksum is known
    assert "swiglu_limit" in silu and "2 GiB" in offsets and "MAY BE WRONG" in silu


def test_a_packs_file_that_still_has_the_defect_gets_our_edit_on_top(nightly, tmp_path):
    planned = planned_with(
        nightly, tmp_path / "pack", moe=Source(nightly.roots).text(MOE) + "# of the pack\n"
    )
    ours = sources.survey(nightly, "gfx942").files[MOE]
    assert planned.files[MOE] == ours + b"# of the pack\n"
    assert planned.changed_by[MOE] == ["pack", "bitmatrix_mask"]
    assert b"wide_indexer.scores" in planned.files[SPARSE_OPS]  # its AITER kernel is not known


def test_a_packs_file_that_is_not_recognised_is_not_taken_for_the_fix(nightly, tmp_path):
    planned = planned_with(nightly, tmp_path / "pack")
    assert (
        "bitmatrix_mask" not in planned.built and "bitmatrix_mask" in assessment.alarms(planned)[0]
    )


def test_files_that_are_known_by_their_checksums(nightly, tmp_path, monkeypatch):
    digest = hashlib.sha256(b"moe = 1\n").hexdigest()[:16]
    monkeypatch.setitem(study_pack.MENDS, "bitmatrix_mask", {MOE: digest})
    monkeypatch.setitem(study_pack.DEFECTS, MOE, study_pack.DEFECTS[MOE]._replace(checksum=digest))
    planned = planned_with(nightly, tmp_path / "pack")
    (defect,) = assessment.known_defects(planned)
    assert "swiglu_limit" in defect.sentence and "commit 6391290" in defect.sentence
    assert planned.built["bitmatrix_mask"] == "pack" and not defect.chosen
    assert not any("swiglu_limit" in doubt for doubt in assessment.in_doubt(planned))


def test_on_other_compute_units_a_pack_loses_only_its_tables(nightly, tmp_path):
    whole, less = (planned_with(nightly, tmp_path / "pack", units) for units in (304, 80))
    assert whole.files.keys() - less.files.keys() == {"tuning/gemm.csv"}
    assert less.variables == less.pack.env == {} and "gemm_tuning_tables" not in less.built
    (said,) = set(assessment.warnings(less)) - set(assessment.warnings(whole))
    assert "gemm.csv is left out" in said and "304 compute units" in said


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
    names = ("csrc/a.cu", "hsa/gfx942/a.co", "3rdparty/composable_kernel/a.hpp")
    for name in names:
        files.write(tmp_path / name, name)
    supplied = pack.read(write_pack(tmp_path / "pack"), nightly, "gfx942", 304)
    out = building.build(sources.survey(nightly, "gfx942", pack=supplied), tmp_path / "out").path
    assert tuple((out / name).read_text() for name in names) == names


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "vllm/vllm-openai-rocm:v0.20.1"}, "made for vLLM 0.20.1"),
        ({"image": "some/image@sha256:00"}, "version is not known"),
        ({"more": [f"../outside.py:{SITE}/vllm/a.py"]}, "leaves the pack"),
        ({"more": [f"./link.py:{SITE}/vllm/a.py"]}, "leaves the pack"),
        ({"more": [f"./patches/moe.py:{SITE}/vllm/../../a.py"]}, "not inside a package"),
        ({"more": [f"./patches/moe.py:{SITE}/sitecustomize.py"]}, "not inside a package"),
        ({"more": [f"./patches/new.py:{SITE}/vllm/a.py"]}, "does not list"),
    ],
)
def test_a_pack_that_does_not_fit_is_refused(nightly, tmp_path, changes, message):
    folder = write_pack(tmp_path / "pack", **changes)
    (folder / "link.py").symlink_to(tmp_path / "outside.py")
    with pytest.raises(BadInput, match=message):
        pack.read(folder, nightly, "gfx942", 304)


def test_an_edited_file_fails_its_checksum(nightly, tmp_path):
    folder = write_pack(tmp_path / "pack")
    (folder / "patches" / "moe.py").write_text("moe = 2\n")
    with pytest.raises(BadInput, match=r"patches/moe\.py differs"):
        pack.read(folder, nightly, "gfx942", 304)
