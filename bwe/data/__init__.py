"""Speech for training and scoring: corpora, codecs, and the lines that narrow it."""
