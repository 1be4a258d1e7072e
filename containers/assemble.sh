# Runs inside the base. Makes /opt/env from /opt/staging, with nothing in it that tells of this machine or this day.
set -e
bash /opt/staging/install.sh /opt/staging /opt/env --no-pyc
python=/opt/env/bin/python
if [ -e $python ] && $python -sBc 'import sys; sys.exit(sys.version_info < (3, 7))'; then
  env -i PYTHONHASHSEED=0 LC_ALL=C.UTF-8 $python -sB /opt/staging/bytecode.py
fi
: >/opt/env/conda-meta/history
