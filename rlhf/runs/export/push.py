"""Uploads an exported folder to the Hugging Face hub."""

import logging
import shlex
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from rlhf.errors import TrainingError, UserError

logger = logging.getLogger(__name__)

# `from_pretrained` would mix an earlier upload's shards or adapter with the new weights. The history keeps them.
EARLIER_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter_*"]


def require_pushable(repository: str, public: bool) -> None:
    """Comes before the export, so that a mistake costs no time. It changes nothing on the hub."""
    if repository.count("/") != 1:
        raise UserError(f"--push: name the repository as OWNER/NAME, not {repository}.")
    if not get_token():
        raise UserError("--push needs a login to the hub. Run `hf auth login`, or set HF_TOKEN.")
    try:
        is_private = HfApi().model_info(repository).private
    except RepositoryNotFoundError:
        return
    except Exception as error:  # The HTTP library, and so the error's type, changes with the client's version.
        raise UserError(f"--push: cannot look up {repository} on the hub: {error}") from None
    if not is_private and not public:
        raise UserError(f"--push: {repository} exists and is public. Add --public to upload there, or name another.")
    if is_private and public:
        logger.warning("%s is private, and stays so. Its settings on the hub can change that.", repository)


def push(folder: Path, repository: str, public: bool, message: str) -> None:
    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        hub.upload_folder(
            repo_id=repository, folder_path=folder, commit_message=message, delete_patterns=EARLIER_WEIGHTS
        )
    except Exception as error:
        again = shlex.join(["hf", "upload", repository, str(folder), *([] if public else ["--private"])])
        raise TrainingError(f"The upload failed: {error}\nThe model is in {folder}, and `{again}` sends it.") from None
    logger.info("Uploaded it to %s.", address)
