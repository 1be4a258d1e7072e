# Runs inside the base. Makes /opt/env from the folder that it lies in, with nothing that tells of this machine or this day.
# With ONTO set, /opt/env is there already, and what the wheels add to it goes below that folder.
set -e
staging=${0%/*}
bash $staging/install.sh $staging /opt/env --no-pyc
python=/opt/env/bin/python
if [ -e $python ] && $python -sBc 'import sys; sys.exit(sys.version_info < (3, 7))'; then
  env -i PYTHONHASHSEED=0 LC_ALL=C.UTF-8 $python -sB $staging/bytecode.py "$ONTO"
fi
[ -n "$ONTO" ] || : >/opt/env/conda-meta/history
