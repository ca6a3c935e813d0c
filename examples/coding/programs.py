"""Small right programs, into which make_tasks.py puts bugs. No program is in two splits.

Each is its docstring, its parameters' kinds, and its body. A, B, C and D stand for names that are chosen at random, and
the parameters are the first of them.
"""

TRAIN = [
    ("The largest value.", "numbers", "B = max(A)\nreturn B"),
    ("The smallest value, doubled.", "numbers", "B = min(A)\nreturn B * 2"),
    ("The sum of the squares.", "numbers", "B = 0\nfor C in A:\n    B += C * C\nreturn B"),
    ("How many values are even.", "numbers", "B = 0\nfor C in A:\n    if C % 2 == 0:\n        B += 1\nreturn B"),
    ("The text in upper case.", "text", "B = A.strip()\nreturn B.upper()"),
    ("The words, in lower case.", "text", "B = A.lower()\nreturn B.split()"),
    ("The length of the longest word.", "text", "B = [len(C) for C in A.split()]\nreturn max(B)"),
    ("The square root, rounded down.", "number", "B = math.sqrt(A)\nreturn math.floor(B)"),
    ("The hypotenuse.", "number number", "C = A * A + B * B\nreturn math.sqrt(C)"),
    ("The area of a circle.", "number", "B = A * A\nreturn math.pi * B"),
    ("The mean, as a whole number.", "numbers", "B = statistics.mean(A)\nreturn int(B)"),
    ("The larger of the two.", "number number", "C = max(A, B)\nreturn C"),
    ("The distance between the two.", "number number", "if A > B:\n    return A - B\nreturn B - A"),
    ("The product of the values.", "numbers", "B = 1\nfor C in A:\n    B *= C\nreturn B"),
    ("The values over a limit.", "numbers number", "C = [D for D in A if D > B]\nreturn C"),
    ("Whether any value is over ten.", "numbers", "B = [C > 10 for C in A]\nreturn any(B)"),
    ("The number of digits.", "number", "B = 0\nwhile A > 0:\n    A //= 10\n    B += 1\nreturn B"),
    ("The first letters, in upper case.", "text", "B = ''\nfor C in A.split():\n    B += C[0]\nreturn B.upper()"),
    ("The text backwards.", "text", "B = list(A)\nB.reverse()\nreturn ''.join(B)"),
    ("The middle value.", "numbers", "B = sorted(A)\nreturn statistics.median(B)"),
    ("How many boxes of six are needed, rounded up.", "number", "B = A / 6\nreturn math.ceil(B)"),
    ("The smaller of the two, plus one.", "number number", "C = min(A, B)\nreturn C + 1"),
    ("The letters that are not vowels.", "text", "B = [C for C in A if C not in 'aeiou']\nreturn ''.join(B)"),
    ("Whether all values are odd.", "numbers", "B = [C % 2 == 1 for C in A]\nreturn all(B)"),
    ("The running totals.", "numbers", "B = itertools.accumulate(A)\nreturn list(B)"),
    ("The first word, in lower case.", "text", "B = A.split()[0]\nreturn B.lower()"),
    ("The greatest common divisor, squared.", "number number", "C = math.gcd(A, B)\nreturn C * C"),
    ("The value, capped at a maximum.", "number number", "if A > B:\n    A = B\nreturn A"),
]
DEVELOPMENT = [
    ("The smallest square.", "numbers", "B = [C * C for C in A]\nreturn min(B)"),
    ("The last word, in upper case.", "text", "B = A.split()\nC = B[-1]\nreturn C.upper()"),
    ("The sum of the odd values.", "numbers", "B = 0\nfor C in A:\n    if C % 2:\n        B += C\nreturn B"),
    ("The logarithm, rounded up.", "number", "B = math.log(A)\nreturn math.ceil(B)"),
    ("The commonest value, less one.", "numbers", "B = statistics.mode(A)\nreturn B - 1"),
]
TEST = [
    ("The largest last digit.", "numbers", "B = []\nfor C in A:\n    B.append(C % 10)\nreturn max(B)"),
    ("The length of the shortest word.", "text", "B = map(len, A.split())\nreturn min(B)"),
    ("The words with dashes, in lower case.", "text", "B = '-'.join(A.split())\nreturn B.lower()"),
    ("The factorial of the last digit.", "number", "B = A % 10\nreturn math.factorial(B)"),
    ("The mean of the two, rounded down.", "number number", "C = (A + B) / 2\nreturn math.floor(C)"),
    ("The halvings until one is left.", "number", "B = 0\nwhile A > 1:\n    A = A // 2\n    B = B + 1\nreturn B"),
    ("Whether any word is long.", "text", "B = A.split()\nreturn any(len(C) > 6 for C in B)"),
    ("The spread of the values.", "numbers", "if len(A) < 2:\n    return 0\nB = statistics.stdev(A)\nreturn round(B)"),
    ("The distinct values, in order.", "numbers", "B = set()\nfor C in A:\n    B.add(C)\nreturn sorted(B)"),
    ("Each value with its neighbour.", "numbers", "B = itertools.pairwise(A)\nreturn [list(C) for C in B]"),
]
