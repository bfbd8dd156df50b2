"""The tense-transfer study: how does a model carry a sentence's tense into its paraphrase?"""
