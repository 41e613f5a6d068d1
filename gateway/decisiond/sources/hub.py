"""Models from the Hugging Face Hub, through its cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

from huggingface_hub import constants, errors, hf_hub_download, model_info

from decisiond.errors import StartupError
from decisiond.sources.files import is_file, part_paths
from decisiond.sources.names import (
    DEFAULT_QUANT,
    NO_PROJECTOR,
    HubSource,
    all_parts,
    choose_file,
    choose_projector,
    model_files,
)

# huggingface_hub reads these from the environment, and httpcore2 passes them to epoll, which overflows past 24 days.
_MAX_TIMEOUT_S = 86_400
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)


def fetch_files(source: HubSource, revision: str | None, with_projector: bool) -> tuple[Path, Path | None]:
    """The model and its projector."""
    repository, revision = source.repository, revision or constants.DEFAULT_REVISION
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    # The cache alone cannot tell that a file is its repository's only model, and a branch's snapshot moves on
    # when another quant is fetched later. So each choice is written down.
    choice = _choice_file(repository, f"{revision}:{(source.quant or '').upper()}")
    listing = None
    with explained_failures(repository, revision):
        if is_file(choice) and _is_whole(chosen := cache / choice.read_text("utf-8")):
            model = chosen
        elif cached := _in_snapshot(cache, source, revision):
            model = cached
        else:
            listing = _listing(repository, revision)
            names = all_parts(choose_file(source, listing))
            paths = [Path(hf_hub_download(repository, name, revision=revision, cache_dir=cache)) for name in names]
            model = paths[0]
            _write_choice(choice, str(model.relative_to(cache)))
    return model, _fetch_projector(cache, repository, model, listing) if with_projector else None


def _fetch_projector(cache: Path, repository: str, model: Path, listing: list[str] | None) -> Path | None:
    """From the model's own commit, since a later upload's projector may not fit it."""
    folder, snapshots, commit, *_ = model.relative_to(cache).parts
    snapshot = cache / folder / snapshots / commit
    # Only the hub can say that a repository has no projector. That answer is written down too, as an empty name.
    choice = _choice_file(repository, f"{commit}:projector:{model.name}")
    try:
        with explained_failures(repository, commit):
            if is_file(choice):
                name = choice.read_text("utf-8")
            elif listing is None and (cached := choose_projector(repository, model.name, _files_in(snapshot))):
                return snapshot / cached
            else:
                name = choose_projector(repository, model.name, listing or _listing(repository, commit)) or ""
                _write_choice(choice, name)
            if name and not is_file(snapshot / name):
                hf_hub_download(repository, name, revision=commit, cache_dir=cache)
            return snapshot / name if name else None
    except StartupError as error:
        raise StartupError(
            f"cannot find the projector of {model.name} (`projector: {NO_PROJECTOR}` serves text only): {error}"
        ) from error


def _listing(repository: str, revision: str) -> list[str]:
    return [file.rfilename for file in model_info(repository, revision=revision).siblings or ()]


def _choice_file(repository: str, asked: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "decisiond", "choices", repository, quote(asked, safe="")).expanduser()


def _write_choice(choice: Path, text: str) -> None:
    # In one step, since a file that a crash left empty would read as "no projector".
    choice.parent.mkdir(parents=True, exist_ok=True)
    draft = choice.with_name(uuid4().hex)
    draft.write_text(text, "utf-8")
    draft.replace(choice)


def _files_in(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if is_file(path)]


def _in_snapshot(cache: Path, source: HubSource, revision: str) -> Path | None:
    """Finds a quant that is in the cache, whichever program put it there."""
    folder = cache / f"models--{source.repository.replace('/', '--')}"
    reference = folder / "refs" / revision
    snapshot = folder / "snapshots" / (reference.read_text().strip() if is_file(reference) else revision)
    names = model_files(_files_in(snapshot), source.quant or DEFAULT_QUANT)
    return snapshot / names[0] if len(names) == 1 and _is_whole(snapshot / names[0]) else None


def _is_whole(path: Path) -> bool:
    return all(map(is_file, part_paths(path)))


@contextmanager
def explained_failures(repository: str, revision: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError:
        raise StartupError(f"{repository} is gated; accept its terms on the hub, then set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"the hub has no repository {repository}; check the name, set HF_TOKEN if it is private, "
            "or start a file's path with ./"
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{repository} has no revision {revision}; name a commit, tag or branch of it") from None
    except errors.OfflineModeIsEnabled:
        raise StartupError(
            f"what was asked of {repository} is not cached, and HF_HUB_OFFLINE is set; "
            "unset it, or run `decisiond pull` where there is a network"
        ) from None
    # The hub's client lets errors from its HTTP and transfer libraries through, and they share no narrower base.
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise StartupError(
            f"cannot fetch {repository} ({cause}); check the network, and that {constants.HF_HOME} is writable "
            "and has room, or run `decisiond pull` beforehand"
        ) from error
