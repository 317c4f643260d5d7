"""What each contract means, written from its text. It imports nothing from Manyrail.

The formulas take the dtype of their arguments: in float64 they are the oracle, and in the dtype
under test they show how much error plain torch makes.
"""
