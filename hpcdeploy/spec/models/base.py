"""What the models of cluster.yaml share."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from hpcdeploy.spec import values as v

Section = Literal[
    "base", "network", "storage", "users", "nvidia", "scheduler", "environments", "images"
]
Role = Literal["controller", "login", "compute", "storage"]
Arch = Literal["x86_64", "aarch64"]
SECTIONS: tuple[Section, ...] = get_args(Section)

Variables = dict[v.VariableName, v.Text]
Sysctls = dict[
    Annotated[str, v.matching(r"[a-z]\w*(\.[\w-]+)+", "a sysctl", "Write it as vm.swappiness.")],
    v.Text,
]
Settings = dict[v.SettingName, v.Text]


class Model(BaseModel):
    # Deferred, so that only the root builds a validator.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_omitted(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {
                key: value
                for key, value in data.items()
                if value is not None or key not in cls.model_fields
            }
        return {} if data is None else data
