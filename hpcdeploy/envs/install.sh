# Installs a lock's packages with no network: on hosts, in images, and in the rendered definitions.
# Usage: bash install.sh STAGING PREFIX [--no-pyc]
# STAGING holds micromamba, the packages, and their names in conda.txt and wheels.txt. All are verified already.
# Those in kept.txt, if there is one, are in PREFIX already. An image's base may have only bash and coreutils.
# With ONTO set, the wheels go below that folder, and PREFIX is only read.
set -eo pipefail
staging=$1 prefix=$2 root=$1/root
umask 022
rm -rf "$root"
mkdir "$root"
cd "$staging"

# With a home of its own, so that it neither reads nor writes the caller's conda files.
alone() { env -i PATH=/usr/bin:/bin HOME="$root" LC_ALL=C.UTF-8 "$@"; }

touch kept.txt
declare -A kept
packages=() wheels=()
while read -r name; do kept[$name]=yes; done <kept.txt
while read -r name; do [ "${kept[$name]}" ] || packages+=("$name"); done <conda.txt
while read -r name; do [ "${kept[$name]}" ] || wheels+=("$name"); done <wheels.txt
verb=create
[ ! -s kept.txt ] || { verb=install; touch "$prefix/conda-meta/history"; }

if [ ${#packages[@]} -gt 0 ]; then
  { echo @EXPLICIT; for name in "${packages[@]}"; do echo "$staging/$name"; done; } >"$root/explicit.txt"
  # Each thread that unpacks holds a window of up to 128 MiB.
  alone MAMBA_EXTRACT_THREADS=4 ./micromamba $verb --yes --quiet --offline --no-rc "${@:3}" \
    --root-prefix "$root" --prefix "$prefix" --file "$root/explicit.txt"
fi

if [ -s wheels.txt ]; then
  # The lock knows conda's packages by conda's names. Only here can it be seen what they really hold.
  alone "$prefix/bin/python" -IB - <<'PYTHON'
import importlib.metadata, re, sys
plain = lambda name: re.sub(r"[-_.]+", "-", name).lower()
present = [plain(found.metadata["Name"] or "") for found in importlib.metadata.distributions()]
kept = set(open("kept.txt"))
wheels = {plain(wheel.partition("-")[0]): wheel in kept for wheel in open("wheels.txt")}
both = sorted(name for name, is_kept in wheels.items() if present.count(name) > is_kept)
sys.exit(f"pip would replace conda's {', '.join(both)}. Take from conda the packages that need it." if both else 0)
PYTHON
fi

if [ ${#wheels[@]} -gt 0 ]; then
  for index in "${!wheels[@]}"; do
    [[ ${wheels[index]} == *.built ]] || continue
    # pip reads a wheel's name, and this one was built for exactly this environment.
    named=$(alone "$prefix/bin/python" -IB -c 'import sys, zipfile
print(next(n.split(".dist-info/")[0] for n in zipfile.ZipFile(sys.argv[1]).namelist() if n.count("/") == 1 and n.endswith(".dist-info/WHEEL")))' "${wheels[index]}")
    cp "${wheels[index]}" "$root/$named-py3-none-any.whl"
    wheels[index]=$root/$named-py3-none-any.whl
  done
  # Like uv, which chose the wheels, this takes no notice of an upper bound on Python.
  alone PIP_CONFIG_FILE=/dev/null PIP_ROOT_USER_ACTION=ignore "$prefix/bin/python" -IB -m pip install --quiet \
    --no-deps --ignore-requires-python --no-index --no-cache-dir --disable-pip-version-check --no-warn-script-location \
    ${3:+--no-compile} ${ONTO:+--root "$ONTO"} "${wheels[@]}"
fi
[ -z "$ONTO" ] || exit 0

# The packages' activation scripts run once, under bash. Their effect is kept as plain data, which any shell can read.
activate='for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ ! -e "$script" ] || . "$script"; done >&2'
# Some of TensorFlow's wheels do not find all of NVIDIA's by themselves, and then use the CPU.
activate+='
for site in "$CONDA_PREFIX"/lib/python3.*/site-packages; do
  [ -d "$site/tensorflow" ] && [ ! -L "${site%/*}" ] || continue
  for folder in "$site"/nvidia/*/lib; do [ ! -d "$folder" ] || export LD_LIBRARY_PATH=$folder:$LD_LIBRARY_PATH; done
done'
(cd / && env -i PATH="$prefix/bin:/usr/bin:/bin" CONDA_PREFIX="$prefix" PYTHONNOUSERSITE=1 bash -c "$activate; env -0") |
  LC_ALL=C sort -z >"$root/activated"
mkdir -p "$prefix/etc/hpcdeploy"
while IFS='=' read -r -d '' name value; do
  case $name in _ | PWD | OLDPWD | SHLVL | *BACKUP* | *[!A-Za-z0-9_]*) continue ;; esac
  case $value in *$'\n'*) continue ;; esac
  action=set rest=
  if [[ $name == *PATH ]]; then
    IFS=: read -ra parts <<<"$value"
    action=prepend rest="\"\${$name:+:\$$name}\"" value=
    for part in "${parts[@]}"; do
      case $part in '' | /usr/bin | /bin) ;; *) value+=${value:+:}$part ;; esac
    done
    [ -n "$value" ] || continue
  fi
  quote=\'
  printf '%s\t%s\t%s\n' "$action" "$name" "$value" >&3
  printf "export %s='%s'%s\n" "$name" "${value//$quote/$quote\"$quote\"$quote}" "$rest"
done <"$root/activated" >"$prefix/etc/hpcdeploy/variables.sh" 3>"$prefix/etc/hpcdeploy/variables.tsv"
