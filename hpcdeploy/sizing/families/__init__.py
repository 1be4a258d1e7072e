"""Each family of models as a list of layers, with the parameters that transformers builds."""

from dataclasses import replace

from hpcdeploy.sizing import towers
from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.families import dense, sparse  # noqa: F401
from hpcdeploy.sizing.families.parts import FAMILIES
from hpcdeploy.sizing.model import Model, Weight


def read_model(config: Config) -> Model | None:
    """None for a type that is not known."""
    if not isinstance(name := config.get("model_type"), str) or not name:
        raise config.error("model_type", "The key is missing.", "Give the model's own config.json.")
    if name in FAMILIES:
        return FAMILIES[name](config)
    if name not in towers.VISION:
        return None
    vision = towers.VISION[name]
    # Older files have the language model's keys at the top.
    text = config.section("text_config") or config
    inner = text.get("model_type")
    inner = inner if isinstance(inner, str) and inner in FAMILIES else vision.text
    tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", vision.tied))
    model = FAMILIES[inner](text.with_values(model_type=inner, tie_word_embeddings=tied))
    tower = config.section("vision_config")
    parameters = vision.parameters(tower, config, model.hidden) if tower else 0
    return replace(model, family=name, first=(*model.first, Weight("vision", parameters)))
