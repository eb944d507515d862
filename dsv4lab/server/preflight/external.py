"""The preflight of someone else's server, which is asked nothing."""

from collections.abc import Iterator

from dsv4lab.conclusion import say
from dsv4lab.profile import Profile
from dsv4lab.server.preflight.problems import Checklist, Problems, error
from dsv4lab.verdicts import Check


def _url(profile: Profile) -> Problems:
    if not profile.engine.url:
        yield error("no_url", f"The profile {profile.name} needs a server: pass --url URL.")


def _server_gap(profile: Profile) -> Iterator[Check]:
    why = say("Someone else starts it, and this command asks it nothing.")
    yield Check.not_offered(say("the server"), why)


CHECKLIST = Checklist(of_the_settings=[_url], of_a_launch=[], gaps=[_server_gap])
