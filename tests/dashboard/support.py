import httpx

MARKUP = "<img src=x onerror=alert(1)>"


def client_for(url):
    """For the dashboard at an address with a token."""
    address, _, token = url.partition("?token=")
    headers = {"authorization": f"Bearer {token}"}
    # Plain HTTP has no use for the authorities, which are slow to load.
    return httpx.AsyncClient(
        base_url=address, headers=headers, trust_env=False, verify=False, timeout=30
    )


async def read(client, path, **parameters):
    response = await client.get(f"api/{path}", params=parameters)
    assert response.status_code == 200, response.text
    return response.json()
