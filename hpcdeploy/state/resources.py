"""The kinds of thing that a host can be told to have.

Scripts run under `sh -e`. A guard changes nothing: it exits 0 when there is nothing to do, or
prints why and exits 1. Any other status means that it could not tell. What it prints is a
`GuardAnswer`.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from hpcdeploy.agent.changes.answer import GuardAnswer

Cost = Literal["live", "restart", "drain", "reboot"]

# In a script, the name that the cluster file gives the host. Hosts can then share one script.
HOST = "$HPCDEPLOY_HOST"
# The day on which a locked user's account expired.
LOCKED_DAY = "1"


def excused(reason: str, condition: str = "systemd-detect-virt -qc") -> str:
    """The start of a guard whose resource does not apply where `condition` holds: by default, in a
    container.
    """
    return f"if {condition}; then {GuardAnswer(reason, not_applicable=True).echo()}; exit 0; fi\n"


class ResourceId(str):
    """`KIND:NAME`, as plans, the history and hosts' records write it."""

    __slots__ = ()

    @classmethod
    def of(cls, kind: str, name: str) -> "ResourceId":
        return cls(f"{kind}:{name}")

    @property
    def kind(self) -> str:
        return self.partition(":")[0]

    @property
    def name(self) -> str:
        return self.partition(":")[2]


@dataclass(frozen=True, kw_only=True)
class _Resource:
    kind: ClassVar[str]
    name: str
    cost: Cost = "live"
    # The shared storage that it lies on. One host writes it for all.
    storage: str | None = None
    # Whether replacing one that hpcdeploy did not make needs --adopt.
    needs_adopt: bool = False
    # Whether changing it harms jobs that run on the host.
    disturbs_jobs: bool = False
    # Whether it then harms any work on the GPUs, also where no scheduler knows of that work.
    uses_gpus: bool = False
    # Whether it tells users what the scheduler has, and so must not change before the scheduler
    # does.
    follows_scheduler: bool = False
    remedy: str = "Mend the cause on the host, and apply again."

    @cached_property
    def id(self) -> ResourceId:
        return ResourceId.of(self.kind, self.name)


@dataclass(frozen=True, kw_only=True)
class Package(_Resource):
    kind = "package"
    installer: Literal["apt", "dnf"]
    # A condition that holds where the site has put something of its own in the package's place.
    unless: str = ""
    # No older release of it is ever installed.
    lowest: str = ""
    # The release in a repository that is not there until `apply` has added it.
    expected: str = ""
    # The release of Slurm that the plugin in it must have been compiled for.
    plugin_of: str = ""
    # Whether its daemon has to wait for its settings. Debian's packages start theirs at once.
    stays_stopped: bool = False
    remedy: str = (
        "Check that the host reaches its package repositories, and that they have the package."
    )


@dataclass(frozen=True, kw_only=True)
class _Path(_Resource):
    mode: int = 0o644
    # Also the group. None leaves both to the file system, as a prefix without root needs.
    owner: str | None = "root"
    # Where it is not the owner's.
    group: str | None = None
    # That group's id, by which a host knows it before it has the group.
    gid: int | None = None
    # A daemon may pass it to this group, and let its group read it. That is no drift.
    daemon_group: str | None = None
    # Whether a plan leaves its content to a command of its part, whose guard tells what changes.
    internal: bool = False
    remedy: str = "Check that the file system is mounted, writable and not full."


@dataclass(frozen=True, kw_only=True)
class Folder(_Path):
    kind = "folder"
    mode: int = 0o755


@dataclass(frozen=True, kw_only=True)
class File(_Path):
    """With no content, a file that must not exist."""

    kind = "file"
    content: bytes | None
    # Keeps the content out of diffs.
    private: bool = False
    # A command that must accept the new file, whose path is `%s`, before that replaces the old one.
    test: str | None = None

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content or b"").hexdigest()


@dataclass(frozen=True, kw_only=True)
class Secret(_Path):
    """A copy of a file on the controller.

    Its content is never rendered, shown or stored anywhere else.
    """

    kind = "secret"
    controller: str
    source: str
    remedy: str = "Check that the controller has the file that it is copied from."


@dataclass(frozen=True, kw_only=True)
class Block(_Resource):
    """Marked lines in a file that others write too."""

    kind = "block"
    BEGIN: ClassVar[str] = "# BEGIN hpcdeploy"
    END: ClassVar[str] = "# END hpcdeploy"
    text: str


@dataclass(frozen=True, kw_only=True)
class User(_Resource):
    """An account, with a group of the same name. Without `home` and `shell` it is a service's."""

    kind = "user"
    uid: int
    gid: int
    home: str | None = None
    shell: str | None = None
    groups: tuple[str, ...] = ()
    # Without one, what the host has stays.
    full_name: str | None = None
    # In days since 1970.
    expiry_day: int | None = None
    unlock: bool = False
    needs_adopt: bool = True
    remedy: str = (
        "Check that the user's groups exist, "
        "and that the user is logged out if an id or the home changes."
    )


@dataclass(frozen=True, kw_only=True)
class UserGroup(_Resource):
    """It is never removed, since files may have its gid. Without `gid` the host chooses one."""

    kind = "group"
    gid: int | None
    needs_adopt: bool = True


@dataclass(frozen=True)
class Download:
    # In place of a URL, for a wheel that the admin's machine builds. Its sha256 is then that of
    # the build's inputs, since a compiler need not give the same bytes twice.
    BUILT: ClassVar[str] = "built:"
    name: str
    url: str
    sha256: str

    @property
    def is_built(self) -> bool:
        return self.url == self.BUILT

    @property
    def cache_name(self) -> str:
        return f"{self.sha256[:16]}-{self.name}"


@dataclass(frozen=True)
class ImageFile:
    """An image that the admin's machine builds or pulls."""

    name: str
    version: str
    # Makes the file "$1" with Apptainer alone, for a rendered tree. It runs in the folder that
    # `render` wrote.
    script: str

    @property
    def cache_name(self) -> str:
        return f"{self.name}-{self.version}.sif"


@dataclass(frozen=True)
class Payload:
    """What is sent into `folder` before a command runs.

    The admin's machine fetches the downloads and images.
    """

    folder: str
    files: tuple[tuple[str, bytes], ...]
    downloads: tuple[Download, ...]
    images: tuple[ImageFile, ...] = ()
    # A script, run once `files` are there, that prints the downloads which need not be sent.
    spares: str = ""


@dataclass(frozen=True, kw_only=True)
class Command(_Resource):
    kind = "command"
    guard: str
    script: str
    payload: Payload | None = None
    # Run once the command is no longer declared. It may depend on the command's name alone.
    undo: str | None = None
    # The system packages that the script may install. A lab has to have them.
    installs: tuple[str, ...] = ()
    # A script that prints what this one will ask the package manager for, so that a plan can try.
    requests: str = ""
    # Whether it gives the host further repositories, whose packages a plan cannot know.
    adds_repositories: bool = False
    # The shared storage that it mounts. Until it has, nothing there can be read.
    mounts: str | None = None
    # Whether the host's other changes go on if it fails, as when it works in one user's home.
    isolated: bool = False
    # Whether it fails where its guard names a consequence that no plan has asked about.
    needs_consent: bool = False
    # Whether running it again does no harm, so that `apply` need not ask its guard.
    repeatable: bool = False
    # Whether only a new login sees its effect, as with a change of nsswitch.conf.
    needs_new_login: bool = False


@dataclass(frozen=True, kw_only=True)
class Program(Command):
    """Its scripts are Python. Its guard leaves its status and output in `result`."""

    # Run next, over a new connection, by a change that undoes itself unless the host can still be
    # reached.
    confirm: str | None = None


@dataclass(frozen=True, kw_only=True)
class _InHome(Command):
    """There is one for each user, so it is data, and the agent has its guard and its script."""

    guard: str = ""
    script: str = ""
    isolated: bool = True
    home: str
    uid: int
    gid: int


@dataclass(frozen=True, kw_only=True)
class Home(_InHome):
    pass


@dataclass(frozen=True, kw_only=True)
class JobKey(_InHome):
    """A key with which a job's hosts reach each other."""

    # From the home.
    key: str
    # Those of its line in authorized_keys.
    options: str


@dataclass(frozen=True, kw_only=True)
class Playbook(Command):
    """A site's playbook. The script runs after it."""

    # From the cluster file's folder.
    path: str


@dataclass(frozen=True, kw_only=True)
class Reboot(Command):
    """The host is rebooted before the script runs."""


@dataclass(frozen=True, kw_only=True)
class Service(_Resource):
    """A systemd unit that is enabled, running, and was started after its inputs last changed.

    There are no handlers, which a killed run would lose. A good start leaves a digest of the inputs
    in `stamp`.
    """

    kind = "service"
    cost: Cost = "restart"
    stamp: str
    inputs: tuple[str, ...]
    # A digest of inputs that lie on other hosts.
    revision: str = ""
    # Succeeds once the daemon answers.
    ready: str = "true"
    # Succeeds if the daemon runs with what its files say. It may print what differs.
    current: str | None = None
    # Makes the running daemon take its inputs. Only a plan can know that this is enough, and then
    # sets `reloading`.
    reload: str | None = None
    reloading: bool = False
    # Scripts around each start and reload.
    before: str = ""
    after: str = ""
    # From `excused`, if it cannot run on every host.
    unless: str = ""
    remedy: str = "Mend what the journal names, and apply again."

    @property
    def _digest(self) -> str:
        # With times, so that a file which was edited, loaded by hand and then put back still causes
        # a restart.
        inputs = " ".join(self.inputs) or "/dev/null"
        times = f"stat -Lc %y {inputs}; " if self.inputs else ""
        return f'"$({{ echo {self.revision}; {times}cat {inputs}; }} 2>&1 | sha256sum)"'

    @property
    def guard(self) -> str:
        outdated = GuardAnswer(outdated=True).echo()
        return (
            f"{self.unless}"
            f"systemctl is-active -q {self.name} || {{ echo 'not running'; exit 1; }}\n"
            f"systemctl is-enabled -q {self.name} || {{ echo 'not enabled'; exit 1; }}\n"
            f'[ "$(cat {self.stamp})" = {self._digest} ] || {{ echo \'its files have '
            f"changed since it started'; exit 1; }}\n"
        ) + (f"{self.current} || {{ {outdated}; exit 1; }}\n" if self.current else "")

    @property
    def await_ready(self) -> str:
        return (
            "deadline=$(($(date +%s) + 90))\n"
            f"until said=$({{ {self.ready}; }} 2>&1); do\n"
            f"  systemctl is-active -q {self.name} || {{ echo '{self.name} stopped after it "
            f"started' >&2; exit 1; }}\n"
            f'  [ "$(date +%s)" -lt $deadline ] || {{ echo "no answer in 90 s: $said" >&2; '
            f"exit 1; }}\n"
            "  sleep 0.5\n"
            "done\n"
            f"mkdir -p {self.stamp.rpartition('/')[0]}\n"
            f"{self.after}"
            f"umask 077; echo {self._digest} > {self.stamp}\n"
        )


Resource = Package | Folder | File | Secret | Block | User | UserGroup | Command | Service
