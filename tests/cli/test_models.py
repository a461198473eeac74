def test_a_model_is_published_listed_rolled_back_and_pruned(cli, client):
    versions = []
    for mark in (1, 2, 3):
        client.create_table("cli-staged", 1).set([7], [[mark]])
        versions.append(cli("publish", "[b]m", "cli-live=cli-staged", "--keep", 2, "--json").json)
    try:
        first, second, third = (each["version"] for each in versions)
        assert (
            cli("model", "list").text.split()[-5:]
            == f"[b]m {third} {second}, {first} cli-live".split()
        )
        assert cli("rollback", "[b]m").text == f"model '[b]m' is at version {second}\n"
        assert client.table("cli-live").get([7]).item() == 2
        assert cli("model", "prune", "[b]m").text
        assert "no earlier version" in cli("rollback", "[b]m").complaint
    finally:
        client.drop_table("cli-live")


def test_a_pair_needs_one_equals_sign(offline):
    assert "LIVE=STAGED" in offline("publish", "m", "users").complaint
    assert "twice" in offline("publish", "m", "a=b", "a=c").complaint
