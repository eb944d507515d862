"""Who starts a profile's server, and where its engine runs."""

from dsv4lab.profile import Profile


class Launcher:
    """One way to have a server."""

    starts_server: bool  # the workbench starts it, and so can restart it with other settings
    is_on_this_machine: bool  # its interpreter, files and variables are this machine's


class Native(Launcher):
    """An engine that runs in an interpreter of this machine."""

    starts_server = True
    is_on_this_machine = True


class Compose(Launcher):
    """An engine that runs in a container, under Docker Compose."""

    starts_server = True
    is_on_this_machine = False


class External(Launcher):
    """A server that someone else started."""

    starts_server = False
    is_on_this_machine = False


def of(profile: Profile) -> Launcher:
    if profile.engine.kind == "external":
        return External()
    return Compose() if profile.engine.launcher == "compose" else Native()
