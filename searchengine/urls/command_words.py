"""Splits URL components and link labels into words, and recognizes commands such as "delete"."""

import re
from urllib.parse import unquote

# Verbs that always name a state change when they occur alone.
_VERBS = frozenset(
    """
    accept ack acknowledge activate approve assign ban blacklist cancel clear clone close confirm
    deactivate decline del delete demote deny destroy detach disable disapprove discard disconnect
    dislike dismiss downvote drop enable enroll erase expire finalize flush follow forget freeze
    hide ignore impersonate invalidate join kick kill leave like lock logoff logout mark moderate
    mute pause pin promote prune publish purge reactivate reassign reboot redeem refund regenerate
    reject remove rename renew reopen rerun resend reset resolve restart restore retry revert revoke
    rm rollback rotate shutdown signout snooze submit subscribe suspend terminate toggle trash
    truncate uninstall unset upvote verify void vote wipe withdraw
    shanchu quxiao tuichu zhuxiao
    löschen loeschen entfernen stornieren sperren abmelden supprimer effacer annuler désactiver
    eliminar borrar cancelar excluir apagar remover elimina cancella annulla verwijder verwijderen
    annuleren usuń usun anuluj smazat sil удалить отменить заблокировать выйти видалити hapus xóa
    حذف ลบ
    """.split()  # noqa: SIM905
)
# Words that are also the names of collections or views, as in /archive/2024 and /update/5.
_NOUN_VERBS = frozenset(
    """
    add apply archive block bookmark buy charge checkout claim complete copy create deploy done
    duplicate edit empty end execute favorite favourite feature finish flag grant insert install
    invite merge move pay purchase refresh reserve resume run save seen send set ship sign spam star
    start stop switch sync transfer trigger update upgrade watch
    """.split()  # noqa: SIM905
)
# Words that may accompany a verb in a command, as in "mark all as read" and "deleteUser".
_ARGUMENTS = frozenset(
    """
    a account admin ajax all an api article as attachment booking cache cart category comment do
    draft entry event file from id image invoice item job key link member message msg my news note
    notification now order page password payment permanently photo post product project read record
    request row seen selected session status subscription tag task the this thread ticket to token
    topic unread user
    """.split()  # noqa: SIM905
)
# Words that name a read-only view of an object.
_VIEWS = frozenset(
    """
    about activity agenda amp arrow article back blame blog board calendar chevron content cover
    dashboard detail diff display doc download embed external eye feed fetch file filter find forum
    full gallery get gql graph graphql history home image index info invoice item last link list
    load log lookup main map media meta more news next open overview page pdf permalink photo post
    prev preview previous print product profile query raw read readme receipt report review rss
    search show source story summary team text thread timeline topic tree video view wiki zoom
    """.split()  # noqa: SIM905
)
# Chinese, Japanese and Korean labels have no word boundaries.
_CJK_COMMAND = re.compile(
    r"(?:彻底|永久|立即|批量|全部|一键|确认)?"
    r"(?:删除|刪除|删|移除|取消|撤销|撤回|禁用|停用|启用|封禁|封号|禁言|拉黑|解封|锁定|解锁|清空|清除"
    r"|重置|批准|驳回|拒绝|下架|上架|退款|作废|置顶|标记|标为|设为|确认|关闭|恢复)\w{0,2}"
    r"|\w{0,4}(?:已读|削除|キャンセル|取り消し|삭제|취소)(?:する|하기)?"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_NOUN_ENDING = re.compile(r"(?:s|ion|ment|ity|ance|ence|ing|ory|ary)$")
_MAX_COMMAND_WORDS = 4


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, split at punctuation, digits and camel case."""
    return [word.lower() for word in _WORD.findall(unquote(text))]


def is_verb(word: str, *, include_nouns: bool = False) -> bool:
    """Return whether `word` names a state change.

    With `include_nouns`, words such as "archive" count. Their "un-" forms always do.
    """
    stem = word.removeprefix("un")
    if stem in _NOUN_VERBS:
        return include_nouns or stem != word
    return stem in _VERBS or bool(_CJK_COMMAND.fullmatch(word))


def is_command(words: list[str], *, include_nouns: bool = False, any_object: bool = False) -> bool:
    """Return whether `words` are a verb and its arguments, as opposed to a title with a verb in it.

    With `any_object`, a verb that is the first or last word may have arguments of any name.
    """
    if not 0 < len(words) <= _MAX_COMMAND_WORDS:
        return False
    if len(words) == 1:
        words = _split_compound(words[0])
    verbs = [word for word in words if is_verb(word, include_nouns=include_nouns)]
    if any_object and (words[0] in verbs or words[-1] in verbs):
        return True
    return bool(verbs) and all(word in verbs or _is_argument(word) for word in words)


def is_view(word: str) -> bool:
    return word in _VIEWS or word.removesuffix("s") in _VIEWS


def is_noun(word: str) -> bool:
    """Return whether `word` is a known view or has the ending of an English noun."""
    return is_view(word) or _is_argument(word) or bool(_NOUN_ENDING.search(word))


def _is_argument(word: str) -> bool:
    return word in _ARGUMENTS or word.removesuffix("s") in _ARGUMENTS


def _split_compound(word: str) -> list[str]:
    """Split a verb and an argument that are written as one word, such as "deluser"."""
    for index in range(2, min(len(word) - 2, 16)):
        first = word[:index]
        second = word[index:]
        if (first in _VERBS and second in _ARGUMENTS) or (first in _ARGUMENTS and second in _VERBS):
            return [first, second]
    return [word]
