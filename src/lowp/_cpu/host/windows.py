"""What `host` asks of Windows: the affinity mask, the level 2 cache, and who may write to a file."""

from __future__ import annotations

import ctypes
import msvcrt
import struct
import sys
from ctypes import byref, c_size_t, c_ulong, c_void_p
from functools import cache

assert sys.platform == "win32"

_kernel, _security = ctypes.WinDLL("kernel32"), ctypes.WinDLL("advapi32")
_THIS_PROCESS, _THIS_PROCESS_TOKEN = c_void_p(-1), c_void_p(-4)

# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: its processors, what they share, and for a cache its level and size.
_RELATION = struct.Struct("<Q I4x B3x I 8x")
_SHARE_A_CORE, _SHARE_A_CACHE = 0, 2

_ACL_HEAD, _ACE_HEAD = struct.Struct("<4x H"), struct.Struct("<B3x I")  # the entry count; an entry's type and rights
_FILE_OBJECT = 1
_OWNER_AND_ACCESS_LIST = 0x1 | 0x4
_TOKEN_USER = 1
_ALLOWS, _DENIES = 0, 1
# FILE_WRITE_DATA, FILE_APPEND_DATA, WRITE_DAC, WRITE_OWNER, GENERIC_ALL and GENERIC_WRITE
_RIGHTS_TO_CHANGE = 0x2 | 0x4 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# The system and administrators, who can take any file anyway, and "whoever owns this file".
_ALWAYS_TRUSTED = ("S-1-5-18", "S-1-5-32-544", "S-1-3-4")


def affinity_count() -> int:
    """How many processors the process is confined to, or 0 if it is not. One mask covers only a group of 64."""
    process, system = c_size_t(), c_size_t()
    known = _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(process), byref(system))
    return process.value.bit_count() if known and process.value != system.value else 0


def l2_bytes() -> int:
    """One core's share of the first level 2 cache, or 0 if none is reported."""
    size = c_ulong()
    _kernel.GetLogicalProcessorInformation(None, byref(size))
    table = ctypes.create_string_buffer(size.value)
    if not _kernel.GetLogicalProcessorInformation(table, byref(size)):
        return 0
    relations = list(_RELATION.iter_unpack(table.raw[: size.value]))
    cores = [processors for processors, shared, _, _ in relations if shared == _SHARE_A_CORE]
    for processors, shared, level, nbytes in relations:
        if shared == _SHARE_A_CACHE and level == 2:
            return nbytes // max(sum(bool(core & processors) for core in cores), 1)
    return 0


def is_private(descriptor: int) -> bool:
    """Whether a file's owner, and all whom its access list lets change it, are this user or the system."""
    owner = c_void_p()
    access_list = c_void_p()
    memory = c_void_p()
    file = c_void_p(msvcrt.get_osfhandle(descriptor))
    if _security.GetSecurityInfo(
        file, _FILE_OBJECT, _OWNER_AND_ACCESS_LIST, byref(owner), None, byref(access_list), None, byref(memory)
    ):
        return False
    try:
        if not (owner.value and access_list.value):  # as on FAT, where everyone may write
            return False
        return {_account(owner.value), *_writers(access_list.value)} <= {_this_user(), *_ALWAYS_TRUSTED}
    finally:
        _kernel.LocalFree(memory)


def _writers(access_list: int) -> set[str]:
    writers, entry = set(), c_void_p()
    [count] = _ACL_HEAD.unpack(ctypes.string_at(access_list, _ACL_HEAD.size))
    for index in range(count):
        if not _security.GetAce(c_void_p(access_list), index, byref(entry)) or not entry.value:
            raise ctypes.WinError()
        kind, rights = _ACE_HEAD.unpack(ctypes.string_at(entry, _ACE_HEAD.size))
        if kind != _DENIES and rights & _RIGHTS_TO_CHANGE:
            writers.add(_account(entry.value + _ACE_HEAD.size) if kind == _ALLOWS else "whoever meets a condition")
    return writers


@cache
def _this_user() -> str:
    user = (c_void_p * 16)()  # a TOKEN_USER, which starts with a pointer to the identifier that follows it
    if not _security.GetTokenInformation(_THIS_PROCESS_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), byref(c_ulong())):
        raise ctypes.WinError()
    return _account(user[0])


def _account(identifier: int) -> str:
    text = ctypes.c_wchar_p()
    if not _security.ConvertSidToStringSidW(c_void_p(identifier), byref(text)):
        raise ctypes.WinError()
    account = str(text.value)
    _kernel.LocalFree(text)
    return account
