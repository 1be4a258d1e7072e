import pytest

from hpcdeploy.base.problems import BadInput

FILE = "os: debian-13\nsoftware: {prefix: /srv/software}\nnodes: {a: {hosts: a, scratch: FOLDER}}"


@pytest.mark.parametrize("folder", ["/root", "/opt", "/srv/software"])
def test_a_folder_that_holds_something_else_is_refused_as_scratch(load, folder):
    load(FILE.replace("FOLDER", "/scratch"))
    with pytest.raises(BadInput):
        load(FILE.replace("FOLDER", folder))
