"""What a host's operating system is given."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetPydanticSchema

from hpcdeploy.spec import values as v
from hpcdeploy.spec.models.base import Model

_Word = Annotated[
    str, v.matching(r"[\w./+-]+", "one word", "Use letters, digits and . _ + - / only.")
]


class Time(Model):
    """Time synchronisation. Every host follows the controller as well as its own sources."""

    servers: v.Many[v.Server] = Field(
        (), description="NTP servers to add to those of the distribution."
    )


class Repository(Model):
    """A repository of system packages."""

    url: v.Url = Field(description="Its address.")
    suites: v.Many[_Word] = Field(
        (), description="For apt, as `bookworm`. Without any, the repository is flat."
    )
    components: v.Many[_Word] = Field(("main",), description="For apt, with `suites`.")
    key: v.Text | None = Field(
        None, description="A file with its public key. By default, the keys that hosts have."
    )
    signed: bool = Field(True, description="Whether signatures are checked.")
    nodes: v.Selector = Field(("all",), description="The hosts that use it.")


class Packages(Model):
    """Where hosts get their system packages."""

    repositories: dict[v.Name, Repository] = Field(
        {}, description="Repositories and mirrors by name."
    )
    exclusive: bool = Field(
        False, description="Whether these replace the hosts' own, as a mirror does."
    )
    proxy: v.Url | None = Field(None, description="The HTTP proxy for apt or dnf.")


class Directory(Model):
    """An LDAP directory that has the users. Hosts read it through SSSD."""

    servers: v.Many[
        Annotated[
            str, v.matching(r"ldaps?://[\w.:\[\]-]+/?", "a server", "Write it as ldaps://HOST.")
        ]
    ] = Field(min_length=1, description="As `ldaps://ldap.example.org`. `ldap://` uses StartTLS.")
    base: v.Text = Field(description="The search base, as `dc=example,dc=org`.")
    ca_file: v.Text | None = Field(
        None, description="The PEM file of its authority, unless hosts trust that already."
    )
    bind_dn: v.Text | None = Field(
        None, description="Who searches. By default, nobody in particular."
    )
    password_file: v.HostPath | None = Field(
        None, description="The file on the controller with that one's password."
    )
    layout: Literal["rfc2307", "rfc2307bis", "ad"] = Field(
        "rfc2307", description="The directory's schema."
    )
    homes: v.HostPath = Field("/home", description="The folder that holds its users' homes.")
    allow_groups: v.Many[v.Text] = Field(
        (), description="The groups that may log in. By default, all."
    )
    settings: dict[v.VariableName, v.Text] = Field(
        {}, description="Native keys for the domain in sssd.conf."
    )


class Mail(Model):
    """Alerts by mail."""

    to: v.Many[v.Text] = Field(description="The addresses that get them.")
    sender: v.Text = Field(description="The address that they come from.")
    server: Annotated[
        str, v.matching(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\]):[0-9]{1,5}", "a server", "Write HOST:PORT.")
    ] = Field(description="The SMTP server, as `mail.example.org:587`.")
    tls: bool = Field(True, description="Whether STARTTLS is required.")
    user: v.Text | None = Field(None, description="The login there.")
    password_file: v.HostPath | None = Field(
        None, description="The file on the controller that holds its password."
    )


class Monitoring(Model):
    """Exporters, and a Prometheus that alerts."""

    server: v.Server | None = Field(
        None, description="The host that runs Prometheus and Alertmanager."
    )
    webhook_file: v.HostPath | None = Field(
        None, description="The file on the controller that holds the URL which gets alerts."
    )
    mail: Mail | None = Field(None, description="Alerts by mail.")
    node_exporter: bool = Field(
        True, description="Whether every host exports its own metrics, on port 9100."
    )
    dcgm_exporter: bool = Field(
        False, description="Whether GPU hosts export those of their GPUs, on port 9400."
    )
    scrapers: v.Many[v.Address] = Field(
        (), description="The addresses that may read the exporters, besides `server`."
    )


class SiteFile(Model):
    """A file of the site's."""

    source: v.Text = Field(
        description="The file to copy. `PATH: SOURCE` is short for this key alone."
    )
    mode: v.Mode | None = Field(
        None, description="As `0600`. By default 0644, or 0755 for a program."
    )
    owner: v.UserName = Field("root", description="Its owner and group.")
    validate_with: (
        Annotated[
            str,
            v.matching(
                r"[^%\x00-\x1f]*%s[^%\x00-\x1f]*", "a command", "Put one %s where the file goes."
            ),
        ]
        | None
    ) = Field(
        None,
        alias="validate",
        description="A command that must accept the new file, as `visudo -cf %s`.",
    )
    reload: v.Name | None = Field(None, description="The service to reload when the file changes.")


class SiteFolder(Model):
    """A folder of the site's. It is never removed."""

    mode: v.Mode | None = Field(None, description="By default 0755.")
    owner: v.UserName = Field("root", description="Its owner.")
    group: v.UserName | None = Field(None, description="By default the owner's.")


class SiteCheck(Model):
    """A check of the site's own. Text alone is its `run`."""

    run: v.Text = Field(description="A shell command that must succeed within 20 s.")
    nagios: bool = Field(
        False, description="Read its exit code, first line and first figure as a Nagios plugin's."
    )
    remedy: v.Text | None = Field(None, description="What to do when it does not pass.")


def _or_text(schema: Any, handler: Any) -> dict[str, Any]:
    return {"anyOf": [handler(schema), {"type": "string"}]}


class Extra(Model):
    """A site's own packages, files and playbooks. They are applied last, in that order."""

    nodes: v.Selector = Field(("all",), description="The hosts that get them.")
    packages: v.Many[v.PackageName] = Field((), description="System packages.")
    folders: dict[v.HostPath, SiteFolder] = Field({}, description="Folders by their path.")
    checks: dict[
        v.Name,
        Annotated[
            SiteCheck,
            BeforeValidator(lambda value: value if isinstance(value, dict) else {"run": value}),
            GetPydanticSchema(get_pydantic_json_schema=_or_text),
        ],
    ] = Field({}, description="Checks by their name. Each has the id `site.NAME`.")
    files: dict[
        v.HostPath,
        Annotated[
            SiteFile,
            BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value),
            GetPydanticSchema(get_pydantic_json_schema=_or_text),
        ],
    ] = Field({}, description="Files by their path on the hosts.")
    playbooks: v.Many[v.Text] = Field(
        (), description="Ansible playbooks. Each runs again when it changes."
    )
    inputs: v.Many[v.Text] = Field(
        (), description="Files and folders whose change runs the playbooks again too."
    )
