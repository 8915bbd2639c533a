"""Upload a model's folder to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from detox.runtime.console import note
from detox.runtime.errors import InputError, brief


class Upload:
    """A new repository is private unless `public`. One that exists stays as it is, and gets a commit."""

    def __init__(self, repository: str, public: bool) -> None:
        self._name, self._public = repository, public
        with self._asking():
            validate_repo_id(repository)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client passes on whatever its HTTP library raised
            raise InputError(
                f"Cannot push to {self._name}: {brief(error)}. Check the name, the connection and HF_TOKEN. "
                "A finished folder is pushed by: detox-lm export FOLDER --push-to-hub NAME"
            ) from None

    def prepare(self) -> str:
        """Make the repository, which shows before any long work whether the token may. Returns its full name."""
        with self._asking():
            return HfApi().create_repo(self._name, private=not self._public, exist_ok=True).repo_id

    def send(self, folder: Path) -> None:
        name = self.prepare()
        with self._asking():
            HfApi().upload_folder(repo_id=name, folder_path=folder, commit_message="Add a detox-lm export")
        note(f"Pushed {folder} to {name}.")
