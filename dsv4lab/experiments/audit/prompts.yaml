# What the audit asks beside needles. Each request takes one topic, in its style.
topics: [a baker, a sailor, an old bridge, a storm, a night train, a village school, a garden, a fox]
short:
  chat: Write a long story about {}.
  completion: "A long story about {}\n\n"
long:
  chat: >-
    Write a diary about {}, with an entry for each of 400 days. Give every day its own two sentences,
    in which something new happens. Skip no day, and do not sum up.
  completion: "A diary of 400 days about {}\n\nDay 1:"

# The text whose continuation is decoded, and then prefilled.
opening: " The harbour had been quiet all week, until one morning a ship came in that nobody"

# Padding for an exact token count. The first list in which each piece is one token is used.
padding:
  - [" the", " old", " and", " for", " our", " her", " his", " two"]
  - [" a", " the", " in", " at"]
  - [" a"]
  - ["."]
