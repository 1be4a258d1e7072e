"""The system's updates. They leave the GPU driver and the scheduler as they are."""

from hpcdeploy.agent.changes.steps import PATIENTLY
from hpcdeploy.agent.probe.command import Run

_KEPT = (
    "^(lib|kmod-|firmware-|xserver-xorg-video-|linux-modules-)?nvidia|^(lib)?cuda(1|-drivers|-compat)"
    "|^libnvcuvid|^libnvoptix|^libxnvctrl|slurm|^openpbs|^gridengine"
)
LOG = "/var/log/hpcdeploy-update.log"
# Pins that last for this command alone, so that a killed run leaves no hold behind.
_START = f"""\
{PATIENTLY}if command -v apt-get >/dev/null && ! command -v dnf >/dev/null; then
  pins=$(mktemp); trap 'rm -f "$pins"' EXIT
  dpkg-query -Wf '${{Package}} ${{Version}} ${{db:Status-Status}}\\n' | awk '$1 ~ /{_KEPT}/ && $3 == "installed" {{
    print "Package: " $1 "\\nPin: version " $2 "\\nPin-Priority: 1001\\n"}}' > "$pins"
  [ ! -e /etc/apt/preferences ] || cat /etc/apt/preferences >> "$pins"
  export DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l
  apt="apt-get -q -o Dir::Etc::Preferences=$pins -o DPkg::Lock::Timeout=600"
else
  apt=
  kept=$(rpm -qa --qf '%{{NAME}}\\n' | grep -E '{_KEPT}' | paste -sd,)
  dnf="dnf -q ${{kept:+--exclude=$kept}}"
fi
"""
_REBOOT_IF_DUE = """\
newest=$(ls -v /boot/vmlinuz-[0-9]* 2>/dev/null | grep -v rescue | tail -n 1)
if [ -e /run/reboot-required ] ||
  { [ -e "/boot/vmlinuz-$(uname -r)" ] && [ "$newest" != "/boot/vmlinuz-$(uname -r)" ]; } ||
  { [ -z "$apt" ] && dnf -C needs-restarting -r 2>/dev/null | grep -q 'Reboot is required'; }
then echo '(reboot)'; fi
"""
# It is among the words that both commands print.
REBOOT_IS_DUE = "(reboot)"
# Prints the packages that have an update.
PENDING = Run(
    f"""{_START}if [ -n "$apt" ]; then
  patiently $apt update --error-on=any >&2
  [ -z "$(dpkg --audit)" ] || echo dpkg
  listed=$($apt --simulate --with-new-pkgs upgrade); echo "$listed" | awk '$1 == "Inst" {{print $2}}'
else
  listed=$($dnf --refresh check-update) || [ $? = 100 ]
  echo "$listed" | awk '/^Obsoleting/ {{exit}} NF == 3 {{sub(/[.][^.]*$/, "", $1); print $1}}'
fi
{_REBOOT_IF_DUE}""",
    seconds=900,
)
# Into a file, since a pipe that breaks with the connection would stop it half way.
INSTALL = Run(
    f"""{_START}if [ -n "$apt" ]; then
  keep='--force-confdef --force-confold'
  patiently dpkg $keep --configure -a &&
    $apt $(printf ' -o Dpkg::Options::=%s' $keep) --yes --with-new-pkgs upgrade
else
  $dnf --assumeyes upgrade
fi > {LOG} 2>&1 || {{ tail -n 5 {LOG} >&2; exit 1; }}
{_REBOOT_IF_DUE}""",
    seconds=7200,
)
