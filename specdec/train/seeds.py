"""Beginnings of user turns, for the target to complete when it writes its own prompts."""

import random
from dataclasses import dataclass


def _listed(text: str) -> list[str]:
    return [entry.strip(" \n").replace("\\n", "\n") for entry in text.split("|")]


_TOPICS = _listed("""
    volcanoes|the Roman Empire|a city council vote|electric cars|a football final|vaccines|jazz|inflation|a robbery|
    coral reefs|the Second World War|a school reunion|chess|a hospital strike|black holes|a film premiere|coffee|
    the French Revolution|a missing hiker|machine learning|a court ruling|bees|remote work|a train crash|photosynthesis|
    a general election|ancient Egypt|a rock band|solar power|a tennis champion|sleep|a family business|the Moon landing|
    a flood|immigration|a television series|gardening|the stock market|a royal wedding|earthquakes|a museum|diabetes|
    the Olympic Games|a new phone|free trade|a novelist|the Amazon river|a police investigation|renting a flat|genetics|
    the American Civil War|a video game|public transport|a restaurant|climate change|a basketball season|Buddhism|
    a charity|computer security|a trip to Japan|the constitution|a pop singer|taxes|dinosaurs|a job interview|India|
    an airline|poetry|a house fire|the human heart|a university|the Internet|a painter|farming|a peace treaty|Canada|
    social media|a zoo|probability|the Middle Ages|a start-up|cooking rice|a lighthouse|electricity|a marathon|ethics
""")
_NAMES = _listed("""
    Maria|Tom|Aisha|Chen|Olivia|Raj|Peter|Fatima|Lucas|Hannah|Diego|Grace|Ivan|Mei|Samuel|Nora|Ben|Priya|Jack|Elena
""")
_PLACES = _listed("""
    London|Texas|Paris|Sydney|Chicago|Nairobi|Berlin|Scotland|Mumbai|California|Toronto|Madrid|New York|Brazil|China
""")
_REQUESTS = _listed("""
    Write a short story about {topic} in which|Write a blog post about {topic} that|Write an email to {name} about|
    Write a poem about {topic}, using|Explain {topic} to|Describe how|Compare {topic} with|List five|Give me advice on|
    What are the main|What is the difference between|Why do|How does|How can I|Can you help me|Suggest some|
    I am preparing a talk on {topic}. What|I have a question about {topic}. How|Discuss the effects of {topic} on|
    Imagine you are {name}, an expert on {topic}.|Pretend to be a|Plan a|Is it true that|Create a table of|Analyze the|
    Write a Python function that|Write a program to|How do I implement|Fix the bug in this code:\\n\\ndef|Solve for x:|
    If all|Translate into French: "|Translate this into English: Die|Translate to Spanish: The|
    Correct the grammar: {name}
""")
_QUESTIONS = _listed("""
    Who was the first|Who wrote|Who won the|Who plays|When did|When was the|Where is the|Where does|What is the name of|
    What year did|Which country|How many|What does the|In {place}, what|Regarding {topic}, who|what is the|who is the
""")
_PROBLEMS = _listed("""
    {name} has {number}|{name} buys {number}|A shop in {place} sells {number}|A train travels {number}|
    There are {number}|{name} earns ${number}|Every day, {name}|A class of {number} students|A rectangle has|
    A farmer has {number}|A recipe needs {number}|In a survey of {number}
""")
_PASSAGES = _listed("""
    {place} -- Officials said on Monday that|A {number}-year-old man from {place}|{name}, {number}, was|
    Police in {place} have|A report on {topic}, published this week, found|The history of {topic} began in|
    News about {topic}: The|Encyclopedia entry on {topic}. The|Researchers at the University of|The company announced|
    The film, released in|The album was recorded in|The team won the|{name} was born in {place} in|The city of|
    Dear {name},\\n\\nI am writing about {topic}.|Last summer, {name} and|The Battle of|The series follows|
    In {place}, {topic} has|The manager said after the match that|According to a study of {topic},|The president of
""")
# What comes before a passage, and what comes after it.
_TASKS = (
    ("Summarize the following text.\n\n", ""),
    ("Give a summary of this article: ", ""),
    ("", "\n\nSummarize the text above in a few sentences."),
    ("", "\n\nWhat are the key facts here?"),
    ("Rewrite this more clearly:\n\n", ""),
    ("Proofread this text:\n", ""),
    ("Extract the names, places and dates from this text.\n\n", ""),
    ("Answer from the passage.\n\n", "\n\nQuestion: What happened, and who was involved?"),
    ("", "\nWhat does the passage say about this, and why?"),
    ("Context: ", "\n\nWho or what is this about?"),
    ("", "\nWhen and where did this take place?"),
    ("", ""),
)


@dataclass(frozen=True)
class Seed:
    """A user turn: `opening`, then at least `least` tokens of the target's own up to a stop, then `closing`."""

    opening: str
    least: int
    stops: tuple[str, ...]
    closing: str = ""


def seed(number: int) -> Seed:
    """The same for the same number."""
    chance = random.Random(number)

    def opening(templates: list[str]) -> str:
        words = {"topic": _TOPICS, "name": _NAMES, "place": _PLACES, "number": list(map(str, range(12, 90)))}
        return chance.choice(templates).format(**{key: chance.choice(among) for key, among in words.items()})

    kind = chance.random()
    if kind < 0.33:
        before, after = chance.choice(_TASKS)
        return Seed(before + opening(_PASSAGES), chance.randint(40, 180), (".",), after)
    if kind < 0.48:
        return Seed(opening(_PROBLEMS), 16, ("?",))
    if kind < 0.63:
        return Seed(opening(_QUESTIONS), 2, ("?", "\n"))
    return Seed(opening(_REQUESTS), chance.randint(3, 20), (".", "?"))
