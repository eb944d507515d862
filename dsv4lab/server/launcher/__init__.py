"""The three ways to have a server: native, under Docker Compose, or started by someone else.

launcher.of(profile).starts_server  # a fact of the form, which loads nothing
launcher.load(profile).describe()   # the form's behaviour. base.py lists all of it
"""

import pkgutil
from typing import TYPE_CHECKING, cast

from dsv4lab.errors import BadInput
from dsv4lab.profile.schema import Engine, Profile

if TYPE_CHECKING:
    from dsv4lab.server.launcher.base import Launcher
    from dsv4lab.server.launcher.ours import OurLauncher


class Form:
    launcher: str  # the class that has its behaviour, in this folder
    starts_server: bool  # the workbench starts it, and so can restart it with other settings
    is_on_this_machine: bool  # its interpreter, files and variables are this machine's
    why_no_interpreter: str | None = None


class Native(Form):
    launcher = "native:NativeLauncher"
    starts_server = True
    is_on_this_machine = True


class Compose(Form):
    launcher = "compose:ComposeLauncher"
    starts_server = True
    is_on_this_machine = False
    why_no_interpreter = "The engine runs in a container, whose packages are not looked at."


class External(Form):
    launcher = "external:ExternalLauncher"
    starts_server = False
    is_on_this_machine = False
    why_no_interpreter = "The server is someone else's, so there is no engine here to look at."


def of(profile: Profile) -> Form:
    return of_engine(profile.engine)


def of_engine(engine: Engine) -> Form:
    if engine.kind == "external":
        return External()
    return Compose() if engine.launcher == "compose" else Native()


def load(profile: Profile) -> "Launcher":
    """The profile's launcher. Only its own form is imported."""
    return cast("Launcher", pkgutil.resolve_name(f"{__name__}.{of(profile).launcher}")(profile))


def load_ours(profile: Profile) -> "OurLauncher":
    """Like `load`, for a profile whose server the workbench must start."""
    if not of(profile).starts_server:
        raise BadInput(
            f"The server of {profile.name} is someone else's, so it is not started here."
        )
    return cast("OurLauncher", load(profile))
