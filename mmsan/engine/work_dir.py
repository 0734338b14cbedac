"""Deciding whether a run starts or resumes in its ``work_dir``, and locking that directory."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.config import Config

from mmsan.checkpoint.io import read_checkpoint
from mmsan.config.dumping import get_dumped_config_name
from mmsan.config.geometry import restore_geometry
from mmsan.datasets.split_state import get_split_state
from mmsan.engine.runner import BEST_CHECKPOINT, LAST_CHECKPOINT
from mmsan.utils.errors import UserError
from mmsan.utils.logging import is_rank_zero, logger


def configure_work_dir(cfg: Config, work_dir: Path, resume: bool | str | Path) -> Config:
    """Set ``work_dir``, and for a resumed run its checkpoint, split, input size and anchors.

    Args:
        cfg: The config.
        work_dir: The directory for checkpoints and logs.
        resume: True for ``work_dir/last.pth``, or the checkpoint to resume.

    Returns:
        The config with ``work_dir`` and ``resume``, and ``load_from`` if it resumes.

    Raises:
        UserError: The run would overwrite another's checkpoints, or there is nothing to resume.
    """
    cfg = copy.deepcopy(cfg)
    cfg.update(work_dir=str(work_dir), resume=False)
    has_checkpoints = any((work_dir / name).exists() for name in (LAST_CHECKPOINT, BEST_CHECKPOINT))
    source = work_dir / LAST_CHECKPOINT if isinstance(resume, bool) else Path(resume)
    if resume is True and not source.is_file() and not has_checkpoints:
        if not (work_dir / get_dumped_config_name(cfg)).is_file():
            raise UserError(f"There is no {source} to resume. Check --work-dir.")
        logger.warning(f"The run in {work_dir} ended before its first save, so it starts again.")
        return cfg
    continues_here = resume and source.parent.resolve() == work_dir.resolve()
    if has_checkpoints and not continues_here:
        raise UserError(
            f"{work_dir} holds an earlier run. Continue it with --resume, or choose another "
            "--work-dir."
        )
    if resume:
        stored = read_checkpoint(source, memory_map=True).config
        cfg, state = restore_geometry(cfg, stored), get_split_state(stored)
        cfg.update(resume=True, load_from=str(source), resumed_split_state=state)
    return cfg


@contextmanager
def lock_work_dir(work_dir: Path) -> Iterator[None]:
    """Hold an exclusive lock on ``work_dir/.lock`` on rank 0.

    Raises:
        UserError: Another process holds the lock.
    """
    work_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            if is_rank_zero():
                stack.enter_context(FileLock(work_dir / ".lock", timeout=0))
        except Timeout:
            raise UserError(
                f"Another run is using {work_dir}. Choose another --work-dir."
            ) from None
        yield
