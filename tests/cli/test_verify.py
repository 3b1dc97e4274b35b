import re

from support.harness import stream


def test_the_exit_code_tells_whether_the_rows_are_equal(project):
    project.configure()
    project.script({"orders": stream(5, 7), "refunds": stream(1)})
    project.run("sync")
    project.script({"orders": stream(6, 7, 8), "refunds": stream(1)})
    project.run("verify", "shop/refunds")

    done = project.run("verify", exit=3)
    assert re.search(r"orders +3 +2 +1 +0 +1 +NOT EQUAL\nrefunds +1 +1 +0 +0 +0 +equal", done.stdout)
    assert re.search(r'different +{"id":1} +amount', done.stdout)
    assert "tapgate verify shop/orders --repair" in done.stderr

    assert "repaired" in project.run("verify", "shop/orders", "--repair").stdout
    assert project.amounts("shop.orders") == [6, 7, 8]
