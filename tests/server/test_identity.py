"""What a record's id hashes of its server, and what a new setting does to it."""

import pydantic
import pytest

from dsv4lab import profile
from dsv4lab.base import files
from dsv4lab.profile import schema
from dsv4lab.profile.sections import Mark, Neutral
from dsv4lab.runs import Run
from dsv4lab.server import identity, pinning

THEIRS = "engine.url=http://127.0.0.1:1"  # it is never asked
FROZEN = {
    "model": identity.MODEL_SETTINGS,
    "engine": identity.ENGINE_SETTINGS,
    "requests": identity.REQUESTS_SETTINGS,
}


def with_a_new_setting(loaded, section, kind, **given):
    """The profile as a later release would have it, with `novel` in one of its sections."""
    old = getattr(loaded, section)
    newer = pydantic.create_model("Newer", __base__=type(old), novel=(kind, 0))
    return loaded.model_copy(update={section: newer(**old.model_dump(), **given)})


def hashes(loaded):
    return identity.of(Run.create(profile.load("endpoint", THEIRS)), loaded)


def test_the_hashes_of_a_server_are_those_that_stored_runs_have():
    assert hashes(profile.load("endpoint", THEIRS)) == identity.Identity(
        settings="c89e848a5da87427",
        content="ee036ec18eb9fb7e",
        answers="5530b843d1fa0a1d",
        tokenizer="2434ae3e1b286097",
    )


@pytest.mark.parametrize("section", FROZEN)
def test_a_new_setting_counts_only_when_it_is_set_and_can_change_a_result(section):
    loaded = profile.load("endpoint", THEIRS)
    before = hashes(loaded)
    assert hashes(with_a_new_setting(loaded, section, int)) == before
    assert hashes(with_a_new_setting(loaded, section, int, novel=0)) == before
    assert hashes(with_a_new_setting(loaded, section, Neutral[int], novel=1)) == before
    one, two = (hashes(with_a_new_setting(loaded, section, int, novel=n)) for n in (1, 2))
    assert len({before.answers, one.answers, two.answers}) == 3


@pytest.mark.parametrize("section", FROZEN)
def test_every_frozen_setting_still_exists_and_can_change_a_result(section):
    kind = schema.Profile.model_fields[section].annotation
    assert FROZEN[section] <= kind.model_fields.keys() - kind.marked(Mark.NEUTRAL)


def test_a_package_that_a_later_release_looks_for_changes_no_id(lab_for, monkeypatch):
    def answers(**versions):
        monkeypatch.setattr(pinning, "other_engine", lambda run, profile: versions)
        return identity.of(lab.run, lab.profile).answers

    lab = lab_for()
    assert answers(vllm="1", novel="1") == answers(vllm="1") != answers(vllm="2")


def test_folders_and_timeouts_are_not_hashed():
    def digest(*settings):
        return files.digest(identity.server_settings(profile.load("dsw", settings)))

    assert digest("model.dir=/elsewhere", "engine.port=1", "requests.timeout_s=1") == digest()
    assert digest("engine.env.A=1") != digest()


def test_another_image_is_another_server(lab_for, compose):
    first, second = (f"engine@sha256:{digit * 64}" for digit in "12")
    lab = lab_for(*compose, f"stack.image={first}")
    answers = [lab.at({"stack.image": each}).backend.identity.answers for each in (first, second)]
    assert lab.backend.identity.answers == answers[0] != answers[1]
