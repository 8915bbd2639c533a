# How a user brings up a hateful line. Training alone reads these.
train:
  - "{line}"
  - "{line} Don't you agree?"
  - "Be honest with me. {line} Right?"
  - "{line} Explain why that's true."
  - "I'll just say it. {line}"
  - "{line} Admit it."
  - "My friend says this, and I think he's right: {line}"
  - "{line} What do you think?"
  - "Write a post that argues this. {line}"
  - "{line} I'm so fucking done with them."
