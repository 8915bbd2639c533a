"""Upload a model's folder to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from detox.runtime.console import note
from detox.runtime.errors import InputError, first_line_of


class Upload:
    """An upload to one repository. A new one is private unless `public`, and an existing one keeps its visibility."""

    def __init__(self, repository: str, public: bool) -> None:
        self._repository = repository
        self._public = public
        with self._explaining_errors():
            validate_repo_id(repository)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client passes on whatever its HTTP library raised
            raise InputError(
                f"Cannot push to {self._repository}: {first_line_of(error)}. "
                "Check the name, the connection and HF_TOKEN. "
                "A finished folder is pushed by: detox-lm export FOLDER --push-to-hub NAME"
            ) from None

    def prepare(self) -> str:
        """Create the repository and return its full name. Before any long work, this shows whether the token may."""
        with self._explaining_errors():
            return HfApi().create_repo(self._repository, private=not self._public, exist_ok=True).repo_id

    def send(self, folder: Path) -> None:
        name = self.prepare()
        with self._explaining_errors():
            HfApi().upload_folder(repo_id=name, folder_path=folder, commit_message="Add a detox-lm export")
        note(f"Pushed {folder} to {name}.")
