"""A run's policy versions: their record in the store, and their files in the run directory."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from lightning_rl.errors import InputError
from lightning_rl.records import PolicyVersion
from lightning_rl.store import Store
from lightning_rl.system.logs import log
from lightning_rl.system.tensor_files import START_ADAPTER, VersionFiles, damage

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class Versions:
    """Finds versions by number. They never change, so each is read once."""

    def __init__(self, store: Store, run_dir: Path, files: VersionFiles | None = None) -> None:
        """`files` also knows the weights that a running learner has put only into memory."""
        self._store, self._state, self._run_dir = store, store.state, run_dir
        self._find = files.find if files else run_dir.joinpath
        self._known: list[PolicyVersion] = []
        self._unchecked = set(range(self._state.latest_version + 1))  # later ones are saved while this process runs

    def begin(self, start_from: Path | None, roles: list[str]) -> None:
        """Records version 0 of a run that has not begun: the base model, or a copy of the adapter to start from."""
        if self._state.progress is not None:
            self._return_to_checkpoint()
            self._check_resumable(self._state.latest_version)
            return
        path = START_ADAPTER
        if start_from:
            shutil.rmtree(self._run_dir / "versions/0", ignore_errors=True)
            (self._run_dir / path).mkdir(parents=True)
            for name in ADAPTER_FILES:
                shutil.copyfile(start_from / name, self._run_dir / path / name)
        with self._store.transaction():
            self._state.versions.clear()
            self._state.evaluations.clear()
            self._state.held_out_scores, self._known = {}, []
            self._state.versions.append(PolicyVersion(0, dict.fromkeys(roles if start_from else [], path)))

    def _return_to_checkpoint(self) -> None:
        """Full weights that were only in memory have gone with the run. The next version has the last saved ones."""
        latest, saved = self.recorded(self._state.latest_version), self.recorded(self.on_disk()[-1])
        if latest.weights and saved.weights and saved.checkpoint != latest.checkpoint:
            log.warning(
                f"Version {latest.number} has no checkpoint, so training goes on from the weights of version "
                f"{saved.number}, and the updates since are lost. See learner.checkpoint_minutes."
            )
            self._state.versions.append(
                replace(saved, number=latest.number + 1, parent=saved.number, prompt=latest.prompt)
            )

    def _check_resumable(self, number: int) -> None:
        if not (number := self.get(number).checkpoint):
            return
        folder = self._run_dir / "versions" / str(number)
        self._refuse_damage(number, [folder / "checkpoint.json"])
        if not (file := folder / "optimiser.safetensors").exists():
            log.warning(f"{file} is missing, so training goes on from version {number} with a fresh optimiser.")
        elif problem := damage(file):
            raise InputError(f"{file} {problem}. Restore it, or delete it to go on with a fresh optimiser.")

    def _refuse_damage(self, number: int, files: list[Path]) -> None:
        for file in files:
            if problem := damage(file):
                others = ", ".join(str(each) for each in self.on_disk() if each != number)
                raise InputError(
                    f"{file} {problem}. Restore it from a backup. Or `export --format adapter --policy-version N` "
                    f"another version ({others or 'none is left'}), and train in a new --run-dir with --start-from."
                )

    def recorded(self, number: int) -> PolicyVersion:
        """Its files may have been pruned."""
        if number >= len(self._known):
            self._known = self._state.versions.read() or [PolicyVersion(0)]
        if not 0 <= number < len(self._known):
            raise InputError(
                f"There is no version {number}: the latest in {self._run_dir} is {self._state.latest_version}."
            )
        return self._known[number]

    def get(self, number: int | None = None) -> PolicyVersion:
        """A version whose files are there. Without a number, the promoted one, or else the latest."""
        version = self.recorded(self._state.promoted[-1] if number is None else number)
        for path in filter(None, (*version.adapters.values(), version.weights)):
            if not (folder := self._find(path)).is_dir():
                settings = "learner.keep_versions" + " and learner.checkpoint_minutes" * bool(version.weights)
                kept = ", ".join(map(str, self.on_disk()))
                raise InputError(f"Version {version.number} is no longer at {folder}. See {settings}. On disk: {kept}.")
            if version.number in self._unchecked:
                tensors = [folder / "config.json", *folder.glob("*.safetensors")]
                self._refuse_damage(version.number, tensors if version.weights else [folder / n for n in ADAPTER_FILES])
        self._unchecked.discard(version.number)
        return version

    def distance(self, one: int, other: int) -> int:
        """The updates that lie between two versions, through their common ancestor."""
        updates = 0
        while one != other:
            one, newer = sorted((one, other))
            other, updates = self.recorded(newer).ancestor, updates + 1
        return updates

    def _folders(self) -> dict[int, Path]:
        """The folders by number, oldest first. Version 0 counts even where it needs none."""
        folders = {int(each.name): each for each in (self._run_dir / "versions").glob("*") if each.name.isdigit()}
        return {0: self._run_dir / "versions/0"} | dict(sorted(folders.items()))

    def on_disk(self) -> list[int]:
        """Those whose weights are still there, or that have none of their own, oldest first."""
        folders = self._folders()
        return [each for each in range(self._state.latest_version + 1) if self.recorded(each).checkpoint in folders]

    def prune(self, latest: int, kept: set[int], resumable: set[int]) -> None:
        """Removes the other old versions, and the optimiser's state of those merely kept. Version 0 always stays."""
        folders = self._folders()
        newest = max(number for number in folders if number <= latest)
        for number, folder in folders.items():
            if 0 < number < newest and number not in resumable:
                if number in kept:
                    (folder / "optimiser.safetensors").unlink(missing_ok=True)
                else:
                    shutil.rmtree(folder)
