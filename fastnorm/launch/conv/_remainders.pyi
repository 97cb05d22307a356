from fastnorm.executor.signatures.base import Binder
from fastnorm.executor.signatures.winograd import RemaindersCall

missing: int
remainders: Binder[RemaindersCall]
