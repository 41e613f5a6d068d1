"""A configuration from a file or from the command line, with its file sources found and made absolute."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from decisiond.config.consistency import inconsistencies
from decisiond.config.document import Document, read_document
from decisiond.config.schema import Config
from decisiond.config.wording import explain
from decisiond.errors import StartupError
from decisiond.sources.files import absolute_path, is_file, local_path, missing_file_message, missing_projector_message
from decisiond.sources.names import DEMO_SOURCE, NO_PROJECTOR, SMOLLM2_SOURCE, SOURCE_FORMS, default_model_name


def load_config(path: Path) -> Config:
    try:
        document = read_document(path.read_bytes())
    except OSError as error:
        raise StartupError(f"{path}:1: cannot be read ({error.strerror}); check the path and permissions") from None
    if document.content is not None and (config := _validate(document, path.absolute().parent)):
        return config
    mistakes = sorted(dict.fromkeys(document.mistakes), key=lambda mistake: mistake.line)
    raise StartupError("\n".join(f"{path}:{mistake.line}: {mistake.message}" for mistake in mistakes))


def config_from_sources(arguments: Sequence[str]) -> Config:
    """Each argument is `[NAME=]SOURCE`."""
    if not arguments:
        raise StartupError(f"no model was named; give {SOURCE_FORMS}")
    models = {}
    for argument in arguments:
        name, named, source = argument.partition("=")
        if not named or is_file(Path(argument)):
            name, source = default_model_name(argument), argument
        if name in models:
            raise StartupError(f"two models are named {name!r}; give each its own name, as NAME=SOURCE")
        models[name] = {"source": source}
    document = Document({"models": models})
    document.lines = {location: 1 for name in models for location in [("models",), ("models", name)]}
    if config := _validate(document, Path.cwd()):
        return config
    raise StartupError("\n".join(mistake.message.removeprefix("models.") for mistake in document.mistakes))


def demo_config() -> Config:
    models = {DEMO_SOURCE: {"source": DEMO_SOURCE}, SMOLLM2_SOURCE: {"source": SMOLLM2_SOURCE, "load": "on_demand"}}
    return Config.model_validate({"models": models, "default": DEMO_SOURCE})


def _validate(document: Document, folder: Path) -> Config | None:
    """Adds what is wrong to `document.mistakes`."""
    models = document.content.get("models") if isinstance(document.content, dict) else None
    models = models if isinstance(models, dict) else {}
    for name, model in models.items():
        source = model.get("source") if isinstance(model, dict) else None
        if isinstance(source, str) and (path := local_path(source, folder)):
            model["source"] = str(path)
            if not is_file(path):
                document.mistakes.append(document.mistake_at(("models", name, "source"), missing_file_message(path)))
        projector = model.get("projector") if isinstance(model, dict) else None
        if isinstance(projector, str) and projector not in ("", NO_PROJECTOR):
            path = absolute_path(projector, folder)
            model["projector"] = str(path)
            if not is_file(path):
                location = ("models", name, "projector")
                document.mistakes.append(document.mistake_at(location, missing_projector_message(path)))
    content = document.content if isinstance(document.content, dict) else {}
    routes, store = content.get("routes"), content.get("store")
    if isinstance(store, dict) and isinstance(store.get("file"), str):
        store["file"] = str(absolute_path(store["file"], folder))
    try:
        names = [*models, *(routes if isinstance(routes, dict) else ())]
        config = Config.model_validate(document.content, context={"names": names})
    except ValidationError as error:
        document.mistakes += [explain(details, document) for details in error.errors()]
        return None
    document.mistakes += [document.mistake_at(*mistake) for mistake in inconsistencies(config)]
    return None if document.mistakes else config
