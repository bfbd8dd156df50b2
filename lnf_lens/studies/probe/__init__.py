"""The LNF probe: do a head's coefficients say what it computes, and whether it is needed?"""
