"""Commands for Apptainer images."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from hpcdeploy.cli import show_software
from hpcdeploy.cli.commands.options import File, Json
from hpcdeploy.cli.terminal import run
from hpcdeploy.operations.source import Source

app = Typer(
    name="image",
    help="Build, publish and fetch Apptainer images. Reaches no host.",
    epilog="Example: hpcdeploy image build cluster.yaml -o images",
)

Name = Annotated[
    str | None, Argument(metavar="[NAME]", help="One of `images.build`. By default, all.")
]
Folder = Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder for NAME.sif.")]
NoHttps = Annotated[bool, Option("--no-https", help="The registry speaks plain HTTP.")]


@app.command("build", epilog="Example: hpcdeploy image build cluster.yaml torch -o images")
def image_build(
    context: Context,
    file: File,
    output: Folder,
    name: Name = None,
    no_https: NoHttps = False,
    as_json: Json = False,
) -> None:
    """Build and test the images whose inputs have changed. Needs no root."""
    from hpcdeploy.operations import images

    request = images.BuildRequest(Source(file), output, name, not no_https)
    run(context, images.build, request, show_software.images)


@app.command(
    "push", epilog="Example: hpcdeploy image push cluster.yaml -o images --key signing.pem"
)
def image_push(
    context: Context,
    file: File,
    output: Folder,
    name: Name = None,
    tag: Annotated[
        str | None, Option(metavar="T", help="By default, a hash of the lock and the definition.")
    ] = None,
    key: Annotated[Path | None, Option(metavar="PEM", help="The private key to sign with.")] = None,
    no_https: NoHttps = False,
    as_json: Json = False,
) -> None:
    """Build what is missing, and push it to `images.registry`."""
    from hpcdeploy.operations import images

    request = images.PushRequest(Source(file), output, name, not no_https, tag, key)
    run(context, images.push, request, show_software.images)


@app.command(
    "pull",
    epilog=(
        "Example: hpcdeploy image pull oras://registry.example.org/lab/torch:1 --key signing.pub"
    ),
)
def image_pull(
    context: Context,
    source: Annotated[
        str,
        Argument(metavar="NAME|URI", help="An image of this site, as NAME or NAME:TAG, or a URI."),
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="PATH", help="By default, NAME.sif.")
    ] = None,
    key: Annotated[
        Path | None, Option(metavar="PEM", help="The public key that it must verify with.")
    ] = None,
    no_https: NoHttps = False,
    as_json: Json = False,
) -> None:
    """Fetch an image. One that does not verify leaves no file."""
    from hpcdeploy.operations import images

    request = images.PullRequest(source, output, key, not no_https)
    run(context, images.pull, request, show_software.images)


@app.command("list", epilog="Example: hpcdeploy image list oras://registry.example.org/lab")
def image_list(
    context: Context,
    uri: Annotated[
        str | None, Argument(metavar="[URI]", help="A registry or one of its repositories.")
    ] = None,
    no_https: NoHttps = False,
    as_json: Json = False,
) -> None:
    """List this site's images, or every tag in a registry."""
    from hpcdeploy.operations import images

    request = images.ListRequest(uri, not no_https)
    run(context, images.list_images, request, show_software.image_list)
