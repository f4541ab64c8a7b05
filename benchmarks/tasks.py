"""Natural requests: edits, whose replies mostly copy the prompt, and questions, whose don't."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    instruction: str
    text: str
    changes: dict[str, str]

    @property
    def prompt(self) -> str:
        return f"{self.text}\n\n{self.instruction}"

    @property
    def expected(self) -> str:
        text = self.text
        for old, new in self.changes.items():
            text = text.replace(old, new)
        return text


_FUNCTION = '''\
```python
def summarize_orders(orders, tax_rate):
    """Add up the paid orders and find the largest one."""
    acc = 0
    largest = None
    skipped = []
    for order in orders:
        if order["status"] != "paid":
            skipped.append(order["id"])
            continue
        price = order["quantity"] * order["unit_price"]
        if order.get("coupon"):
            price -= order["coupon"]["amount"]
        acc += price
        if largest is None or price > largest["price"]:
            largest = {"id": order["id"], "price": price}
    tax = round(acc * tax_rate, 2)
    return {"net": acc, "tax": tax, "largest": largest, "skipped": skipped}
```'''

_NOTICE = """\
The town libary will close for repairs on the first Monday of March and open six weeks later. \
During that time, books can be returned to the box outside the post office, and no fines will be \
charged. The reading room is getting a new roof, better lamps, and a ramp at the side entrance. \
Members who have reserved a title will recieve a message when it is ready. They can collect it \
from the van that parks by the market on Wednesdays and Saturdays. The story hour for children \
moves to the school hall at the usual time. We apologize for the trouble, and we beleive the \
building will be warmer and brighter when the work is done. If you would like to help us pack the \
shelves, please leave your name at the front desk before the end of February, and bring a pair \
of gloves."""

_SERVICE = {
    "name": "billing",
    "version": "2.4.1",
    "owner": "payments team",
    "server": {"host": "localhost", "port": 8080, "workers": 4, "timeout_seconds": 30},
    "database": {"engine": "postgres", "name": "invoices", "pool_size": 10, "read_only": False},
    "logging": {"level": "info", "format": "json", "keep_days": 14},
    "features": ["refunds", "reminders", "exports"],
}

_LETTER = """\
Dear Ms. Alvarez,

Thank you for asking about the workshop on garden design. It takes place on Tuesday in the old \
glasshouse, from ten in the morning until four. We begin with a walk through the grounds, to see \
how light and soil decide what grows where. After lunch, each guest draws a plan for a plot of \
their own, so please bring its measurements and a few photographs.

Paper, pencils and a simple meal are included in the fee. The paths can be muddy at this time of \
year, and we recommend boots. If you come by train, the number nine bus stops at our gate every \
twenty minutes. Should you be unable to come on Tuesday, let us know two days before, and we will \
gladly return your payment.

With best wishes,
Tom Whitfield"""

EDITS = (
    Edit(
        "Repeat the code above exactly, but rename `tax_rate` to `vat_rate`.",
        _FUNCTION,
        {"tax_rate": "vat_rate"},
    ),
    Edit(
        "Repeat the text above word for word, with its spelling mistakes corrected.",
        _NOTICE,
        {"libary": "library", "recieve": "receive", "beleive": "believe"},
    ),
    Edit(
        "Change the port to 9090, and give the whole updated JSON.",
        f"```json\n{json.dumps(_SERVICE, indent=2)}\n```",
        {"8080": "9090"},
    ),
    Edit(
        "Repeat the letter above word for word, but replace Tuesday with Friday.",
        _LETTER,
        {"Tuesday": "Friday"},
    ),
)

QUESTIONS = (
    "Why do the seasons change? Explain it in detail.",
    "Write a story about a lighthouse keeper who finds a strange map.",
    "What should I think about before moving to another country?",
)
