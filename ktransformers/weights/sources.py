"""From what the user names to one model's weight files."""

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile, Repository, Source, locate
from ktransformers.weights.gguf_file import SHARD_NAME, GGUFModel, read_gguf
from ktransformers.weights.safetensors_file import SafetensorsModel, indexed_shards, read_safetensors

StoredModel = GGUFModel | SafetensorsModel

_INDEX = "model.safetensors.index.json"


def open_weights(source: Source) -> StoredModel:
    """Reads the headers behind a GGUF file or shard, a safetensors file, a folder or a hub id."""
    place = locate(source)
    return _open_repository(place) if isinstance(place, Repository) else _open_file(place)


def _open_file(file: ModelFile) -> StoredModel:
    if not file.name.lower().endswith(".safetensors"):
        return read_gguf(file)
    if "-of-" in file.name.lower() and (index := file.repository.find(_INDEX)):
        shards = indexed_shards(index)
        if any(shard.name == file.name for shard in shards):
            return read_safetensors(shards)
    return read_safetensors([file])


def _open_repository(repository: Repository) -> StoredModel:
    # macOS leaves a "._" companion beside each file that it copies.
    names = [name for name in repository.names if not name.rpartition("/")[2].startswith("._")]
    ggufs = _gguf_models(names)
    safetensors = _safetensors_files(repository, names)
    if len(ggufs) + bool(safetensors) > 1:
        choices = ", ".join([*ggufs, *(file.name for file in safetensors[:1])])
        raise KTransformersError(f"{repository} holds several models. Name one of these files: {choices}.")
    if ggufs:
        return read_gguf(repository.file(ggufs[0]))
    if safetensors:
        return read_safetensors(safetensors)
    raise KTransformersError(f"{repository} holds no .gguf or .safetensors file.")


def _gguf_models(names: list[str]) -> list[str]:
    """One file of each model. Vision projectors and importance matrices are none."""
    models: dict[str, str] = {}
    for name in names:
        file_name = name.rpartition("/")[2].lower()
        if file_name.endswith(".gguf") and "mmproj" not in file_name and not file_name.startswith("imatrix"):
            shard = SHARD_NAME.fullmatch(name)
            models.setdefault(f"{shard['stem']}-of-{shard['count']}" if shard else name, name)
    return list(models.values())


def _safetensors_files(repository: Repository, names: list[str]) -> list[ModelFile]:
    if single := repository.find("model.safetensors"):
        return [single]
    if index := repository.find(_INDEX):
        return indexed_shards(index)
    return [repository.file(name) for name in names if name.lower().endswith(".safetensors") and "/" not in name]
