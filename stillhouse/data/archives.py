"""Extraction of zip and tar archives that never writes outside the output directory."""

import posixpath
import re
import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import IO

from stillhouse.data.codec.limits import check_size_limits
from stillhouse.data.codec.streams import READ_CHUNK_BYTES, open_decompressed
from stillhouse.data.formats import npz
from stillhouse.utils.errors import StillhouseError

ARCHIVE_SUFFIX_PATTERN = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)

_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800


def is_archive_header(header: bytes) -> bool:
    """Return whether `header` starts a tar file, or a zip file that is not an npz file."""
    is_zip = header.startswith(b"PK\3\4") and not npz.matches_header(header)
    is_tar = header[257:262] == b"ustar"
    return is_zip or is_tar


def extract_archive(archive_path: Path, output_directory: Path) -> None:
    """Extract a zip or (compressed) tar archive. Links are extracted as copies.

    Raises:
        StillhouseError: If the archive is corrupt or encrypted, exceeds the size limits or the
            free disk space, or has a member that points outside `output_directory`.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    available_bytes = shutil.disk_usage(output_directory).free
    extractor = _ArchiveExtractor(archive_path, output_directory, available_bytes)
    with open_decompressed(archive_path) as stream:
        is_zip = stream.read(2) == b"PK"
        stream.seek(0)
        if is_zip:
            _extract_zip(stream, extractor)
        else:
            _extract_tar(stream, extractor)


@dataclass
class _ArchiveExtractor:
    """Writes regular files only, so that no link can redirect a later member to the outside."""

    archive_path: Path
    output_directory: Path
    available_bytes: int
    reserved_bytes: int = 0
    member_count: int = 0

    def reserve_space(self, byte_count: int, member_count: int = 1) -> None:
        """Check the size limits and the free disk space before members are written."""
        self.reserved_bytes += byte_count
        self.member_count += member_count
        check_size_limits(self.archive_path, self.reserved_bytes, self.member_count)
        if self.reserved_bytes > self.available_bytes:
            raise StillhouseError(
                f"{self.archive_path} needs at least {self.reserved_bytes:,} bytes when extracted, "
                f"but the temporary directory has {self.available_bytes:,} free. "
                "Point TMPDIR at a larger disk, or extract it yourself.",
                reason="insufficient_disk_space",
            )

    def resolve_member_path(self, member_name: str) -> Path:
        # PureWindowsPath splits at both kinds of slash, and recognizes drive letters.
        member_path = PureWindowsPath(member_name)
        if member_path.anchor or ".." in member_path.parts:
            raise StillhouseError(
                f"{self.archive_path} has a member, {member_name!r}, that points outside the "
                "archive. Create the archive again with relative paths.",
                reason="unsafe_archive_member",
            )
        return self.output_directory.joinpath(*member_path.parts)

    def write_member(self, member_name: str, content: IO[bytes]) -> None:
        path = self.resolve_member_path(member_name)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Exclusive creation: a duplicate member name would otherwise overwrite an image silently.
        with content, path.open("xb") as file:
            shutil.copyfileobj(content, file)


def _extract_zip(stream: IO[bytes], extractor: _ArchiveExtractor) -> None:
    if not zipfile.is_zipfile(stream):
        raise EOFError("the zip file's central directory is missing")
    with zipfile.ZipFile(stream) as archive:
        members = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
        extractor.reserve_space(sum(member.file_size for member in members), len(members))
        for member in members:
            if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise StillhouseError(
                    f"{extractor.archive_path} needs a password. Extract it yourself.",
                    reason="encrypted_archive",
                )
            extractor.write_member(_get_zip_member_name(member), archive.open(member))


def _get_zip_member_name(member: zipfile.ZipInfo) -> str:
    """Prefer UTF-8 to zipfile's CP437 default: macOS writes UTF-8 names without the flag."""
    if member.flag_bits & _ZIP_UTF8_FLAG:
        return member.filename
    try:
        return member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _extract_tar(stream: IO[bytes], extractor: _ArchiveExtractor) -> None:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            content = archive.extractfile(member) if member.isfile() else None
            if content is not None:
                extractor.reserve_space(member.size)
                extractor.write_member(member.name, content)
        _check_tar_end_marker(stream, archive.offset)
        for member in archive:
            if member.issym() or member.islnk():
                _copy_link_target(member, extractor)


def _check_tar_end_marker(stream: IO[bytes], end_offset: int) -> None:
    """Require zero blocks at `end_offset`: tarfile also stops at a truncated or corrupt header."""
    if stream.tell() < end_offset + tarfile.BLOCKSIZE:
        raise EOFError("the tar file's end-of-archive marker is missing")
    while chunk := stream.read(READ_CHUNK_BYTES):
        if any(chunk):
            raise ValueError("a member's header is corrupt")


def _copy_link_target(link: tarfile.TarInfo, extractor: _ArchiveExtractor) -> None:
    # A symbolic link is relative to its own directory; a hard link, to the archive's root.
    base_directory = posixpath.dirname(link.name) if link.issym() else ""
    target_name = posixpath.normpath(posixpath.join(base_directory, link.linkname))
    target_path = extractor.resolve_member_path(target_name)
    if not target_path.is_file():
        raise StillhouseError(
            f"{extractor.archive_path} has a link, {link.name!r}, whose target is not a file in "
            "the archive. Create the archive again with `tar --dereference`.",
            reason="broken_archive_link",
        )
    extractor.reserve_space(target_path.stat().st_size)
    extractor.write_member(link.name, target_path.open("rb"))
