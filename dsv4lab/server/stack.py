"""Gathers what a profile's Docker Compose deployment needs, and has tools/deploy write it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from dsv4lab import workspace
from dsv4lab.client import form
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, value
from dsv4lab.server import engines, known_model, offload, patching, weights
from dsv4lab.tools import deploy

VERSION_NOT_KNOWN = (
    "ANSWERS MAY BE WRONG: the image's vLLM version is not known, and so neither are its defects. "
    "Copy its packages out, and name the folder in patches.vllm_dir."
)
TABLES_NOT_BUILT = (
    "Kernels that the image has built already do not know the rows of gemm_tables. "
    "If AITER lacks a kernel, set engine.env.AITER_REBUILD=1."
)


@dataclass
class JudgedStack(deploy.Stack):
    """A deployment's files, with what is known against the server that they start."""

    defects: list[str] = field(default_factory=list)  # known to change its answers
    doubts: list[str] = field(default_factory=list)  # its answers may be wrong
    warnings: list[str] = field(default_factory=list)  # the doubts, and all lesser things


@dataclass(frozen=True)
class Project:
    """The deployment that the compose launcher writes into the cache, and starts."""

    profile: Profile
    traces_inside = f"{deploy.CRASH_DUMPS}/traces"

    @property
    def folder(self) -> Path:
        return workspace.cache() / "stacks" / f"{self.profile.name}-{self.profile.engine.port}"

    @property
    def traces_outside(self) -> Path:
        return self.folder / deploy.CRASH_DUMPS_OUTSIDE / "traces"

    def command(self) -> list[str]:
        return deploy.compose_command(self.folder)

    def checksums(self) -> bytes:
        return make(self.profile).files[deploy.CHECKSUMS]

    def write(self) -> None:
        deploy.write(make(self.profile), self.folder)


def make(profile: Profile, domain: str | None = None, caddyfile: str | None = None) -> JudgedStack:
    """The profile's deployment. Without a domain it has no proxy, and listens on loopback."""
    if not profile.stack.image:
        raise BadInput(f"The profile {profile.name} names no stack.image. mi300x has one.")
    survey = survey_of_the_image(profile)
    proxy = None
    if domain and caddyfile:
        proxy = deploy.Proxy(profile.stack.proxy_image, domain, caddyfile)
    readiness = _readiness(profile, asks_the_gates=bool(domain))
    plain = deploy.assemble(profile.name, _inference(profile, survey), readiness, proxy)
    stack = JudgedStack(plain.files, plain.port)
    _judge(stack, profile, survey)
    return stack


def survey_of_the_image(profile: Profile) -> patching.Survey | None:
    """The patches for the image's vLLM. Its source is known only from a copy on this machine."""
    settings = profile.patches
    in_image = patching.in_image(profile)
    here = patching.installed(profile)
    is_a_copy = False
    if here and in_image:
        is_a_copy = here.version.public == in_image.version.public
        if settings.vllm_dir and not is_a_copy:
            raise BadInput(
                f"patches.vllm_dir holds vLLM {here.version}, and the image has {in_image.version}."
            )
    survey = patching.plan(profile) if is_a_copy or settings.vllm_dir else None
    if in_image and not survey:
        is_v41 = known_model.is_v41(profile)
        survey = patching.survey_of(in_image, settings, None, profile.engine, is_v41)
    if not survey and (settings.pack or settings.files or settings.gemm_tables):
        raise BadInput("The image's vLLM version is not known. State it with patches.pack_version.")
    return survey


def _inference(profile: Profile, survey: patching.Survey | None) -> deploy.Inference:
    engine = profile.engine
    return deploy.Inference(
        image=str(profile.stack.image),
        packages=profile.stack.packages,
        arguments=engines.argv(profile, None, deploy.MODEL, "0.0.0.0", deploy.PORT),
        variables={**workspace.NO_TELEMETRY, **engine.env},
        port=engine.port,
        weights=weights.location(profile.model),
        config=weights.runtime_config(profile.model) if profile.model.overrides else None,
        patched_files=survey.files if survey else {},
        table_variables=survey.variables if survey else {},
        clear_offload=Path(offload.__file__),
        start_s=engine.start_timeout_s + engine.health_timeout_s,
        stop_s=engine.stop_timeout_s,
    )


def _readiness(profile: Profile, asks_the_gates: bool) -> deploy.Readiness:
    """Under the compose launcher the notebooks ask the gates, and time the first prefill."""
    return deploy.Readiness(
        model=engines.served_name(profile),
        timeout_s=profile.requests.timeout_s,
        garbled=form.GARBLED,
        questions=value(profile, "gates.questions") if asks_the_gates else [],
        max_tokens=value(profile, "gates.max_tokens"),
        warmup_tokens=value(profile, "gates.warmup_tokens") if asks_the_gates else 0,
    )


def judge_patches(stack: JudgedStack, survey: patching.Survey, may_be_on_amd: bool = True) -> None:
    """Note in the stack what the survey knows against it."""
    stack.defects = [defect.sentence for defect in patching.defects_of(survey)]
    if may_be_on_amd and not survey.gpu:
        stack.doubts.append(patching.GPU_NOT_KNOWN)
    stack.doubts += [doubt for doubt in patching.in_doubt(survey) if doubt not in stack.doubts]
    stack.warnings = [*stack.doubts, *patching.lesser_warnings(survey)]


def _judge(stack: JudgedStack, profile: Profile, survey: patching.Survey | None) -> None:
    if survey:
        judge_patches(stack, survey)
    else:
        stack.doubts = [VERSION_NOT_KNOWN]
        stack.warnings = [VERSION_NOT_KNOWN, patching.UNSEEN]
    if profile.patches.gemm_tables and "AITER_REBUILD" not in profile.engine.env:
        stack.warnings.append(TABLES_NOT_BUILT)
    if not weights.known_config(profile.model):
        folder = weights.location(profile.model)
        stack.warnings.append(f"The weights are not in {folder} yet. Notebook 02 downloads them.")
