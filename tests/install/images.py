"""A small image of awkward contents, and ways to look at one."""

import hashlib

from tests.containers import with_apptainer
from tests.support import run

ODD = 'it\'s {{ odd }} $(id) "%post" \\'
FILE = """\
version: 1
name: site
os: debian-12
connection: local
become: false
nodes: {{here: {{hosts: localhost}}}}
software: {{prefix: software, channels: [{channel}, conda-forge]}}
environments:
  small: {{recipe: ./recipe, variables: {{ODD: {odd}}}}}
images:
  registry: oras://{registry}/lab
  https: false
  public_key: site.pub
  build:
    small: {{environment: small, base: base}}
"""
# As conda-forge's compilers do, it guards syntax that only zsh can read.
ACTIVATION = (
    'if [ -n "$ZSH_VERSION" ]; then : "${(P)name}"; fi; '
    '[[ -n $BASH ]] && export GREETING="from $CONDA_PREFIX"\n'
)
# With lines that Apptainer's parser would act on.
SMOKE = """\
import sys, colorlog
print("computes", 7
% 4, "{{ on }}", sys.argv[1])
"""


def sha256(path):
    return f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


def apptainer(*arguments, variables=(), **options):
    # In a user namespace, which needs neither loop devices nor every capability.
    command, *rest = arguments
    flags = ["--userns"] if command in ("exec", "run", "shell", "test") else []
    return run(
        "apptainer", command, *flags, *rest, env=with_apptainer() | dict(variables), **options
    ).stdout


def assert_active(image, tmp_path):
    """Pitfall reports 8 and 10."""
    for folder in (tmp_path / ".local/lib/python3.12/site-packages", tmp_path / "inherited"):
        folder.mkdir(parents=True)
        (folder / "colorlog.py").write_text("raise SystemExit('shadowed')")
    options = {"variables": {"PYTHONPATH": str(tmp_path / "inherited"), "PYTHONHOME": "/nowhere"}}
    script = (
        'python -c "import colorlog" && test -e /opt/env/linked && printf "%s\\n" '
        '"$GREETING" "$ODD"'
    )
    expected, home = f"from /opt/env\n{ODD}\n", ("--home", tmp_path)
    assert apptainer("exec", *home, image, "sh", "-c", script, **options) == expected
    assert apptainer("run", *home, image, "sh", "-c", script, **options) == expected
    assert apptainer("shell", *home, image, input=script, **options) == expected
