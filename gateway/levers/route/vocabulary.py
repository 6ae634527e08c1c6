"""The built-in router's vocabulary. It was written by a model, not fitted to any data."""

from collections.abc import Iterable
from itertools import count
from typing import Final

# For each word, and for each pair by its first word and then its second: the bits of its lists.
LISTS_BY_WORD: Final[dict[str, int]] = {}
LISTS_BY_PAIR: Final[dict[str, dict[str, int]]] = {}

_NUMBERING: Final = count()


class WordList:
    """Words, or pairs of words. Each list has a bit, so one look-up finds all of a word's lists."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.words = frozenset(entries)
        self.bit: int = 1 << next(_NUMBERING)
        for entry in self.words:
            first, _, last = entry.rpartition(" ")
            table = LISTS_BY_PAIR.setdefault(first, {}) if first else LISTS_BY_WORD
            table[last] = table.get(last, 0) | self.bit


def _words(text: str, *others: WordList) -> WordList:
    return WordList([*text.split(), *(word for other in others for word in other.words)])


def _with_plurals(text: str) -> WordList:
    return WordList(word + ending for word in text.split() for ending in ("", "s"))


def _pairs(text: str) -> WordList:
    return WordList(" ".join(phrase.split()) for phrase in text.split(","))


# Evidence that a request is simple

COURTESIES: Final = _words("""
    hi hello hey hiya howdy yo greetings thanks thank thx cheers bye goodbye farewell morning
    afternoon evening night ok okay yes yeah yep no nope sure great cool nice perfect awesome sorry
    welcome hola gracias adiós bonjour salut merci hallo danke tschüss ciao grazie olá obrigado
    obrigada привет спасибо 你好 谢谢 こんにちは ありがとう 안녕하세요 감사합니다 مرحبا شكرا
""")
SMALL_TALK: Final = _words("""
    good you there so much very a lot that it helped helps all for now see later the help again
    everyone to meet day have got please
""", COURTESIES)  # fmt: skip
ASSENTS: Final = _words("yes yeah yep sure please ok okay again")
CLOSINGS: Final = _words("""
    thanks thank thx cheers bye goodbye farewell night no nope hi hello gracias adiós merci danke
    tschüss grazie obrigado obrigada спасибо 谢谢 ありがとう 감사합니다 شكرا
""")
LEAD_INS: Final = _words("please kindly so well um just now also and then there ai", COURTESIES)
QUESTION_WORDS: Final = _words("what whats when where wheres who whos whom whose which how hows")
AUXILIARIES: Final = _words(
    "is are am was were do does did can could will would has have may should"
)
ERRANDS: Final = _words("""
    tell say give show list name find look check get set add remove delete cancel book reserve order
    buy pay send call text remind play pause stop start skip resume repeat turn switch change update
    reset open close track schedule confirm read spell define convert suggest recommend help put let
    share speak talk transfer renew unsubscribe reply respond
""")
TEXT_TASKS: Final = _words("""
    translate summarize summarise rewrite rephrase paraphrase reword shorten proofread correct
    classify categorize categorise label tag extract capitalize capitalise alphabetize
""")
PERSONAL: Final = _words("i im ive id my me mine we our you your youre")
EVERYDAY: Final = _with_plurals("""
    weather forecast time date today tomorrow tonight alarm timer reminder calendar meeting order
    delivery refund return invoice receipt bill account password balance card payment price hour
    address booking reservation flight hotel ticket traffic direction recipe restaurant song music
    joke shopping subscription holiday vacation
""")
MATERIAL: Final = _with_plurals("""
    passage text document article paragraph context excerpt email letter note transcript review
    message above below following
""")
LOOK_UPS: Final = _words("find list name give tell quote identify locate look")
CONTINUATIONS: Final = _words(
    "and also or what how about another one more same too in for", COURTESIES
)

# Reasons to doubt it

REASONING: Final = _words("""
    prove proving proof proofs disprove derive derivation deduce infer solve solving implement
    implementing debug debugging refactor optimize optimise optimal optimally analyze analyse
    analysis critique evaluate assess design designing architect devise formulate formalize justify
    simulate integrate differentiate factorize factorise simplify minimize minimise maximize
    maximise rigorous rigorously riddle puzzle paradox sudoku counterexample contradiction
    contradictions inconsistencies flaw flaws fallacy essay thesis dissertation
""")
REASONING_PAIRS: Final = _pairs("""
    show that, by step, in detail, in depth, think carefully, think hard, reason about, such that,
    many ways, what if, would happen, would have, happens if, of life, letters in, root cause,
    trade off, trade offs, edge cases, work out, must be, follows from, best move
""")
DELIBERATION: Final = _words("""
    why explain compare contrast versus vs difference differences differ pros cons tradeoff
    tradeoffs implication implications consequences strategy strategies argue argument discuss
    elaborate calculate compute estimate predict relationship mechanism ethical ethics morally
    philosophy significance influence influenced affect impact comprehensive detailed develop
    interpret reconcile imply implies caused causes
""")
PROGRAMMING: Final = _with_plurals("""
    algorithm python javascript typescript java rust golang kotlin php perl haskell sql postgres
    postgresql mysql regex bash linux docker kubernetes terraform git api sdk json yaml html css
    react django numpy pandas pytorch tensorflow compiler compile recursion recursive pointer mutex
    deadlock concurrency async segfault traceback exception database schema backend frontend
    microservice array boolean struct runtime kernel cache hash encryption cryptography oauth tcp
    dns aws gpu cpu neural llm dataset bug syntax variable latency distributed consensus
""")
MATHEMATICS: Final = _with_plurals("""
    theorem lemma conjecture hypothesis axiom integral derivative equation inequality polynomial
    matrix matrices eigenvalue vector tensor probability variance deviation regression bayesian
    logarithm factorial prime integer divisible divisor modulo remainder permutation combination
    converge convergence infinite infinitely irrational algebra calculus geometry topology manifold
    triangle polygon radius hypotenuse perimeter complexity digit sqrt subset finite decidable np
    fibonacci
""")
SPECIALIST: Final = _with_plurals("""
    quantum relativity entropy thermodynamic molecule molecular enzyme genome isotope orbital
    velocity acceleration momentum dose dosage overdose mg diagnosis diagnose symptom prognosis
    pregnant suicide suicidal cancer chest medication lawsuit sue liable liability statute
    jurisdiction constitutional legally clause tort patent valuation portfolio hedge amortization
    depreciation monetary fiscal equilibrium consciousness evict eviction custody overdosed pill
    drug
""")
# Technical in some sentences and everyday in others.
AMBIGUOUS: Final = _with_plurals("""
    code function script program class method object string loop query server model network system
    framework library module architecture protocol error graph tree node thread memory theory
    sequence series sum ratio average percent percentage fraction root square factor formula plan
    best efficient efficiently invest contract law game app website
""")
ADVICE_PAIRS: Final = _pairs("should i, should we, safe to, legal to, better to")
MECHANISM_PAIRS: Final = _pairs("how does, how would")
COMPOSING: Final = _words("write draft compose build create generate")
ARITHMETIC: Final = _words("times plus minus divided multiplied squared cubed power mod")
ADVICE: Final = _words("should best better recommend wrong improve fix i my we our")
COMPLAINTS: Final = _words("wrong incorrect mistake mistaken nonsense retry redo")
COMPLAINT_PAIRS: Final = _pairs("""
    not right, not correct, not true, not what, you sure, try again, try harder, think again,
    doesnt work, didnt work, double check
""")
CONDITIONS: Final = _words("if suppose supposing assume assuming given unless each every per")
NUMBERS: Final = _words("""
    two three four five six seven eight nine ten eleven twelve fifteen twenty thirty forty fifty
    hundred thousand million dozen half twice thrice double triple quarter
""")
QUANTITY_PAIRS: Final = _pairs("""
    how many, how much, how long, how old, how far, how fast, the total, in total, what percentage,
    what percent, what fraction, the average, the difference, the sum
""")
VARIABLES: Final = _words("x y z n k p q")
TECHNICAL_ENDINGS: Final = tuple(
    "morphism morphic ology ological ization isation itis osis emia ectomy ivity icity ism".split()
)
FAMILIAR_LONG_WORDS: Final = _with_plurals("""
    information appointment reservation confirmation subscription cancellation temperature
    transaction application international notification registration recommendation ingredient
    instruction restaurant availability anniversary destination replacement requirement maintenance
    interesting translation conversation electricity activity
""")
FAMILIAR_ACRONYMS: Final = frozenset(
    "AI AM PM OK US USA UK EU UN TV ID PIN ATM USD EUR GBP FAQ PDF CEO VAT".split()
)
# Common in other languages that use this alphabet, and no words of English.
FOREIGN: Final = _words("""
    der das und ist nicht ein eine ich sie wie dass für von zu le les des est une que qui pour dans
    vous je du el los las una por para es qué cómo cuál del il che di della sono não uma um het een
    niet dat och är att det jest nie się czy bir ve yang dan
""")
FILLERS: Final = _words("""
    the a an of in on at to for from by with as and or that this it its be been many much according
    question answer q
""", QUESTION_WORDS, AUXILIARIES, MATERIAL, PERSONAL)  # fmt: skip
