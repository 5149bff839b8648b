"""Computes ROUGE-L with rouge-score, on words of any script. That library's own tokenizer keeps only a-z and digits."""

import unicodedata

import regex
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

# In a script that puts no spaces between its words, each character counts as a word. So does an emoji.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Emoji_Presentation}"
_WORD = regex.compile(rf"(?V1)[[{_UNSPACED}]--[\p{{P}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")


class _AnyScript(DefaultTokenizer):
    """Splits text of any script into words. An ASCII word is stemmed as English, exactly as rouge-score does it."""

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
        english = super().tokenize
        return [token for word in words for token in (english(word) if word.isascii() else [word])]


_TOKENIZER = _AnyScript(use_stemmer=True)
_SCORER = RougeScorer(["rougeL"], tokenizer=_TOKENIZER)


def recall(truth: str, generated: str) -> float:
    """Return the share of the true answer's words that the generated one has, in order.

    A true answer with no words, such as "?", scores 1 if it occurs whole in the generated one, and 0 otherwise.
    """
    if not _TOKENIZER.tokenize(truth):
        return float(truth in generated)
    return _SCORER.score(truth, generated)["rougeL"].recall
