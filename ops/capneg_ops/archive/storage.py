"""Where the archive's files are: a folder, or an object store."""

import asyncio
import contextlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from capneg._files import write_private
from capneg_schemas.errors import InvalidInput, Unavailable

_SCHEMES: Final = ("s3", "gs", "az")


def checked_location(text: str, flag: str) -> str:
    """A folder's absolute path, or the URL as it is."""
    if "://" not in text:
        if not text:
            raise InvalidInput("is empty", field=flag)
        return str(Path(text).absolute())
    url = urlsplit(text)
    if url.scheme not in _SCHEMES or not url.netloc or "@" in url.netloc or url.query:
        problem = (
            "must be a folder, or s3://, gs:// or az:// and a bucket; "
            "the credentials and the endpoint come from the environment"
        )
        raise InvalidInput(problem, field=flag)
    return text


class Storage:
    """A missing file is FileNotFoundError, and any other failure is Unavailable."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.folder = None if "://" in location else Path(location)
        self._objects: ObjectStore
        with self._reaching():
            if self.folder:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._objects = LocalStore(self.folder)
            else:
                # The archiver tries again by itself, and says meanwhile what is wrong.
                patience = timedelta(seconds=10)
                self._objects = from_url(
                    location, retry_config={"max_retries": 2, "retry_timeout": patience}
                )

    async def put(self, name: str, data: bytes) -> None:
        """The file is whole and on disk when this returns."""
        with self._reaching():
            if self.folder:
                # obstore does not sync what it writes.
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                await asyncio.to_thread(write_private, self.folder / name, data)
            else:
                await self._objects.put_async(name, data)

    async def size(self, name: str) -> int:
        with self._reaching():
            return (await self._objects.head_async(name))["size"]

    async def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        """Fewer bytes if the file ends sooner."""
        whole = await self.size(name)
        end = whole if size is None else min(whole, offset + size)
        if offset >= end:
            return b""
        with self._reaching():
            return bytes(await self._objects.get_range_async(name, start=offset, end=end))

    async def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._reaching():
            await self._objects.delete_async(name)

    async def written_at(self) -> dict[str, float]:
        """Each file, with the Unix second at which it was written."""
        with self._reaching():
            found = (await self._objects.list_with_delimiter_async())["objects"]
        return {each["path"]: each["last_modified"].timestamp() for each in found}

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (OSError, BaseError) as error:
            cause = " ".join(str(error).partition("Debug source")[0].split())[:300]
            problem = f"the archive at {self.location} failed: {cause}"
            raise Unavailable(problem, code="store_unavailable") from error
